"""Convert LLM checkpoints between frameworks, with no torch and no GPU, in constant memory."""

from weightferry.api.checkpoint import Checkpoint, open
from weightferry.api.converting import Report, convert
from weightferry.errors import (
    DamagedError,
    RefusedError,
    StorageError,
    UsageError,
    WeightferryError,
)
from weightferry.model import Architecture

__version__ = "0.1.0"

__all__ = [
    "Architecture",
    "Checkpoint",
    "DamagedError",
    "RefusedError",
    "Report",
    "StorageError",
    "UsageError",
    "WeightferryError",
    "convert",
    "open",
]
