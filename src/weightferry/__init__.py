"""Convert LLM checkpoints between frameworks, with no torch and no GPU, in constant memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from weightferry.collection import without_collection
from weightferry.errors import (
    DamagedError,
    RefusedError,
    StorageError,
    UsageError,
    WeightferryError,
)
from weightferry.version import __version__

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
    "TrainingState",
    "UsageError",
    "Verdict",
    "WeightferryError",
    "__version__",
    "check",
    "convert",
    "convert_config",
    "diff",
    "load_transformers",
    "open",
]

if TYPE_CHECKING:
    from weightferry.api.check import check
    from weightferry.api.checkpoint import Checkpoint, open
    from weightferry.api.convert import convert
    from weightferry.api.convert_config import Config, convert_config
    from weightferry.api.diff import diff
    from weightferry.api.lazy_weight import LazyWeight
    from weightferry.api.load_transformers import load_transformers
    from weightferry.api.training_state import TrainingState
    from weightferry.model import Architecture
    from weightferry.pipeline.report import Report
    from weightferry.proof.results import Comparison
    from weightferry.proof.verdict import Verdict
else:
    # Each is imported on first use, so that a command starts with only its own part.
    _MODULES = {
        "check": "api.check",
        "Checkpoint": "api.checkpoint",
        "open": "api.checkpoint",
        "Config": "api.convert_config",
        "convert_config": "api.convert_config",
        "convert": "api.convert",
        "Report": "pipeline.report",
        "diff": "api.diff",
        "LazyWeight": "api.lazy_weight",
        "load_transformers": "api.load_transformers",
        "TrainingState": "api.training_state",
        "Architecture": "model",
        "Comparison": "proof.results",
        "Verdict": "proof.verdict",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with without_collection():
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
