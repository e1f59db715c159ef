"""Runs a `Plan`: threads, memory, the journal and Ray. Knows nothing of models or formats."""

from weightferry.engine.budget import Budget
from weightferry.engine.journal import Progress
from weightferry.engine.run import execute

__all__ = ["Budget", "Progress", "execute"]
