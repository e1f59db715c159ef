"""The feed-forward block, gated or not."""

from collections.abc import Iterator
from typing import ClassVar

from weightferry.model.blocks.base import Residual
from weightferry.model.features import Activation, ByLayer, Count, HasBias, Positive, Size
from weightferry.model.params import GATE_UP, Fusion, Param


class FeedForward(Residual, frozen=True, kw_only=True):
    """What a dense MLP and a mixture of experts share."""

    norm_roles: ClassVar = "mlp_norm", "mlp_out_norm"

    hidden_act: Activation = "silu"
    gated_mlp: bool = True
    mlp_bias: HasBias = False
    # Before the activation, the gate is clamped from above, and the linear half on both sides.
    swiglu_limit: Positive | None = None
    glu_linear_offset: float = 0.0  # is added to the linear half, after that

    # What ends the layer: a branch that mixes in the layer's own embedding of the token, if this
    # size is not zero, and then a learned factor on the whole hidden state.
    hidden_size_per_layer_input: Count = 0
    layer_scalar: bool = False

    def params(self) -> Iterator[Param]:
        yield from super().params()
        if width := self.hidden_size_per_layer_input:
            yield Param("layer_input_gate", (width, self.hidden_size), "matrix")
            yield Param("layer_input_out", (self.hidden_size, width), "matrix")
            yield self._norm("layer_input_out_norm")
        if self.layer_scalar:
            yield Param("layer_scalar", (1,), "plain")

    def _mlp(self, prefix: str, width: int) -> list[Param]:
        fusion = Fusion(GATE_UP if self.gated_mlp else GATE_UP[1:], prefix)
        shape = width, self.hidden_size
        return [
            *(Param(role, shape, "matrix", self.mlp_bias, fusion=fusion) for role in fusion.roles),
            self._output(prefix + "down", width, bias=self.mlp_bias),
        ]


class Mlp(FeedForward, frozen=True, kw_only=True):
    """One MLP that every token passes through."""

    title: ClassVar = "a dense MLP"
    layer_lists: ClassVar = {"double_wide_mlp_layers": {"double_wide": True}}

    intermediate_size: Size
    double_wide: ByLayer = False
    post_norm_eps: Positive | None = None  # of the norm after the branch; None is `norm_eps`

    def _branch(self) -> Iterator[Param]:
        yield from self._mlp("", self.intermediate_size * (2 if self.double_wide else 1))


FEED_FORWARDS = [Mlp]
