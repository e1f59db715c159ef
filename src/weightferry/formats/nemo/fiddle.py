"""`io.json`, the object graph that NeMo builds a model from, in fiddle's serialisation."""

from typing import Any

from weightferry.containers.documents import Document

_CONFIG = "fiddle._src.config"


def graph(root: Document) -> Document:
    """From nested mappings as `model.yaml` has them, where `_target_` names what to call."""
    objects: Document = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, list | tuple):
            return _container(
                _name("builtins", type(value).__name__), [encode(v, path) for v in value]
            )
        if not isinstance(value, dict):
            return value
        callee = _name(*value["_target_"].rsplit(".", 1))
        if value.get("_call_") is False:
            return callee
        arguments = {key: item for key, item in value.items() if key != "_target_"}
        no_tags = _container(_name("builtins", "dict"), [], encode((), path))
        kind = _name(_CONFIG, "BuildableTraverserMetadata")
        metadata = _container(
            kind, [callee, encode(tuple(arguments), path), no_tags, no_tags], kind
        )
        items = [encode(item, f"{path}.{key}") for key, item in arguments.items()]
        # NeMo finds a part of the graph by its path.
        objects[path] = _container(_name(_CONFIG, "Config"), items, metadata) | {"paths": [path]}
        return {"type": "ref", "key": path}

    return {"root": encode(root, "<root>"), "objects": objects, "refcounts": {}, "version": "0.0.1"}


def _name(module: str, name: str) -> Document:
    return {"type": "pyref", "module": module, "name": name}


def _container(kind: Document, items: list[Any], metadata: Any = None) -> Document:
    # Loading goes by position, so the labels are only for a reader.
    return {
        "type": kind,
        "items": [[str(i), item] for i, item in enumerate(items)],
        "metadata": metadata,
    }
