"""Convert LLM checkpoints between frameworks, with no torch and no GPU, in constant memory."""

from weightferry.api.checking import check
from weightferry.api.checkpoint import Checkpoint, open
from weightferry.api.configs import Config, convert_config
from weightferry.api.converting import Report, convert
from weightferry.api.diffing import diff
from weightferry.api.lazy_weight import LazyWeight
from weightferry.api.loading import load_transformers
from weightferry.errors import (
    DamagedError,
    RefusedError,
    StorageError,
    UsageError,
    WeightferryError,
)
from weightferry.model import Architecture
from weightferry.proof.comparison import Comparison
from weightferry.proof.verdict import Verdict

__version__ = "0.1.0"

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
