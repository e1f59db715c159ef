"""Runs a `Plan`: threads, memory, the journal and Ray. Knows nothing of models or formats."""

from weightferry.engine.budget import Budget
from weightferry.engine.journal import Progress
from weightferry.engine.run import Preempted, execute

__all__ = ["Budget", "Preempted", "Progress", "execute"]
