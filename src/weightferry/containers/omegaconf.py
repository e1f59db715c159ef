"""OmegaConf's containers, as a pickle has them, to plain dictionaries and lists."""

from typing import Any

from weightferry.containers.documents import require_shallow
from weightferry.containers.unpickling import Record


def plain(value: Any) -> Any:
    """Raises `ValueError` for containers that hold themselves, or that nest past the limit."""
    done: dict[int, Any] = {}  # a pickle can use one container in many places

    def convert(value: Any, depth: int) -> Any:
        require_shallow(depth)
        if isinstance(value, Record) and value.module.startswith("omegaconf."):
            state = value.state if isinstance(value.state, dict) else {}
            return convert(state.get("_content", state.get("_val")), depth + 1)
        if id(value) not in done and isinstance(value, dict):
            done[id(value)] = {key: convert(item, depth + 1) for key, item in value.items()}
        elif id(value) not in done and isinstance(value, list):
            done[id(value)] = [convert(item, depth + 1) for item in value]
        return done.get(id(value), value)

    return convert(value, 0)
