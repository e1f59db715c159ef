"""Runs a `Plan`: threads, the memory budget and progress. Knows nothing of models or formats."""

from weightferry.engine.budget import Budget
from weightferry.engine.run import Progress, execute

__all__ = ["Budget", "Progress", "execute"]
