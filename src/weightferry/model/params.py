"""How a weight is named in the neutral model, and what is known of it.

Code that treats some weights differently, such as casting or quantising, asks the weight's `Param`.
It never looks at the name of a role.
"""

from typing import Literal, NamedTuple

from weightferry.tensors import Shape


class Weight(NamedTuple):
    """The name of one tensor of a `Model`. `diff` prints it, as in `layers.0.q.weight`."""

    role: str
    part: str = "weight"  # or "bias"
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return f"{layer}{expert}{self.role}.{self.part}"


EMBEDDING, HEAD = Weight("embedding"), Weight("head")

Use = Literal[
    "matrix",  # a large matrix product of the language model, which may be quantised
    "vocabulary",  # has a row for each token, so it is padded and cut with the vocabulary
    "plain",  # is cast by --dtype, but never quantised
    "exact",  # keeps its type whatever --dtype says
]


class RopeRows(NamedTuple):
    """Which rows of a weight RoPE rotates: `size` rows from `start`, in each head."""

    head_size: int
    start: int
    size: int


class Fusion(NamedTuple):
    """Matrices that take the same input, and that frameworks therefore often store as one."""

    parts: tuple[str, ...]  # what the field calls them, such as gate and up
    prefix: str = ""  # of their roles

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(self.prefix + part for part in self.parts)


QKV, GATE_UP = ("q", "k", "v"), ("gate", "up")
GATED_QKV = "q", "q_gate", "k", "v"


class Param(NamedTuple):
    """One weight of a block, with its bias if it has one. A matrix is [out, in]."""

    role: str
    shape: Shape
    use: Use
    bias: bool = False
    rope: RopeRows | None = None
    # Set for the gain of a norm. A zero-centred one stores the gain minus one.
    gain: Literal["plain", "zero_centered"] | None = None
    absorbs: str | None = None  # the multiplier that can be multiplied into this weight instead
    fusion: Fusion | None = None
    tied: bool = False  # the embedding serves as this weight, so it is not stored
    unused: bool = False  # checkpoints store it, but the model computes nothing with it
    expert: int | None = None
    layer: int | None = None  # in a tower, which numbers its own layers
