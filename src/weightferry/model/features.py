"""The types of features: the named settings, such as `hidden_size`, that describe a model."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

MOST_LAYERS = 4096
MOST_EXPERTS = 1_000_000  # in all layers together; Kimi K2 has 23,040

Size = Annotated[int, Meta(ge=1, lt=2**40)]
Count = Annotated[int, Meta(ge=0, le=MOST_EXPERTS)]
Depth = Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Layers = tuple[int, ...]  # layer numbers from 0, ascending
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
Bidirectional = Literal["all", "vision"]  # which tokens also see later ones

# A feature that does nothing but add biases. A target that must have them gets zeros.
HasBias = Annotated[bool, Meta(title="bias")]
# A field of a block that only a list of layers sets, so it is not a feature of its own.
ByLayer = Annotated[bool, Meta(title="by layer")]


class Feature(NamedTuple):
    """The type of a feature, and the value that it has unless a config says otherwise."""

    type: Any
    default: Any
