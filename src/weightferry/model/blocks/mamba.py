"""Mamba 2, the state-space mixer of Nemotron-H."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.blocks.base import Residual
from weightferry.model.features import Feature, HasBias, Layers, Positive, Size
from weightferry.model.params import Fusion, Param

# The projections of its input, and the convolutions that follow x, B and C.
PROJECTIONS = "mamba_z", "mamba_x", "mamba_b", "mamba_c", "mamba_dt"
CONVOLUTIONS = "mamba_x_conv", "mamba_b_conv", "mamba_c_conv"


class Mamba(Residual, frozen=True, kw_only=True):
    """Each head has a state. The heads of a group share B and C, which write and read it."""

    title: ClassVar = "Mamba layers"
    placed_by: ClassVar = {"mamba_layers": Feature(Layers, ())}
    norm_roles: ClassVar = AnyAttention.norm_roles

    mamba_num_heads: Size
    mamba_head_dim: Size
    mamba_num_groups: Size
    ssm_state_size: Size
    conv_kernel: Size = 4
    mamba_norm_eps: Positive = 1e-5  # of the gated norm before its output
    use_conv_bias: HasBias = False

    def __post_init__(self) -> None:
        if self.mamba_num_heads % self.mamba_num_groups:
            raise ValueError("mamba_num_heads is no multiple of mamba_num_groups")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return layer in features.mamba_layers

    def _branch(self) -> Iterator[Param]:
        heads = self.mamba_num_heads
        inner, states = heads * self.mamba_head_dim, self.mamba_num_groups * self.ssm_state_size
        for role, rows in zip(PROJECTIONS, (inner, inner, states, states, heads), strict=True):
            yield Param(role, (rows, self.hidden_size), "matrix", fusion=Fusion(PROJECTIONS))
        for role, rows in zip(CONVOLUTIONS, (inner, states, states), strict=True):
            yield Param(role, (rows, 1, self.conv_kernel), "plain", self.use_conv_bias)
        yield Param("mamba_log_decay", (heads,), "plain")
        yield Param("mamba_step_bias", (heads,), "plain")
        yield Param("mamba_skip", (heads,), "plain")
        yield Param("mamba_norm", (inner,), "plain", gain="plain")
        yield self._output("mamba_out", inner, bias=False)


MIXERS = [Mamba]
