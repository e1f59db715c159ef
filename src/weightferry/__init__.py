"""Convert LLM checkpoints between frameworks, with no torch and no GPU, in constant memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from weightferry.errors import (
    DamagedError,
    RefusedError,
    StorageError,
    UsageError,
    WeightferryError,
)

__version__ = "0.3.0"

__all__ = [
    "Architecture",
    "Checkpoint",
    "Comparison",
    "Config",
    "DamagedError",
    "LazyWeight",
    "RefusedError",
    "Report",
    "StorageError",
    "UsageError",
    "Verdict",
    "WeightferryError",
    "check",
    "convert",
    "convert_config",
    "diff",
    "load_transformers",
    "open",
]

if TYPE_CHECKING:
    from weightferry.api.checking import check
    from weightferry.api.checkpoint import Checkpoint, open
    from weightferry.api.configs import Config, convert_config
    from weightferry.api.converting import convert
    from weightferry.api.diffing import diff
    from weightferry.api.lazy_weight import LazyWeight
    from weightferry.api.loading import load_transformers
    from weightferry.api.report import Report
    from weightferry.model import Architecture
    from weightferry.proof.comparison import Comparison
    from weightferry.proof.verdict import Verdict
else:
    # Each is imported on first use, so that a command starts with only its own part.
    _MODULES = {
        "check": "api.checking",
        "Checkpoint": "api.checkpoint",
        "open": "api.checkpoint",
        "Config": "api.configs",
        "convert_config": "api.configs",
        "convert": "api.converting",
        "Report": "api.report",
        "diff": "api.diffing",
        "LazyWeight": "api.lazy_weight",
        "load_transformers": "api.loading",
        "Architecture": "model",
        "Comparison": "proof.comparison",
        "Verdict": "proof.verdict",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
