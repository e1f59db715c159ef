"""What the `write` stage hands on about the output."""

from typing import NamedTuple

from weightferry.model import Model
from weightferry.state_dict import StateDict


class Written(NamedTuple):
    """The state dict of an output, and the model that it stands for if it has a family."""

    state: StateDict
    model: Model | None = None  # as it was fitted
    original: Model | None = None  # before it was fitted
