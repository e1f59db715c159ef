"""The gated delta net, which is the linear attention of Qwen3-Next and Qwen3.5."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.blocks.base import Residual
from weightferry.model.features import Feature, Layers, Size
from weightferry.model.params import Fusion, Param

# The projections of its input, and the convolutions that follow the first three.
PROJECTIONS = "delta_q", "delta_k", "delta_v", "delta_z", "delta_beta", "delta_alpha"
CONVOLUTIONS = "delta_q_conv", "delta_k_conv", "delta_v_conv"


class DeltaNet(Residual, frozen=True, kw_only=True):
    """Keeps a matrix for each head, which every token decays and then corrects."""

    title: ClassVar = "gated delta nets"
    placed_by: ClassVar = {"linear_attention_layers": Feature(Layers, ())}
    norm_roles: ClassVar = AnyAttention.norm_roles

    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    # Of the norm on each head's output. transformers never centres it, whatever the others are.
    zero_centered_gated_norm: bool = False

    def __post_init__(self) -> None:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return layer in features.linear_attention_layers

    def _branch(self) -> Iterator[Param]:
        heads = self.linear_num_value_heads
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = heads * self.linear_value_head_dim
        fusion = Fusion(PROJECTIONS)
        for role, rows in zip(PROJECTIONS[:4], (keys, keys, values, values), strict=True):
            yield Param(role, (rows, self.hidden_size), "matrix", fusion=fusion)
        for role in PROJECTIONS[4:]:  # these have one row for each head, too few to quantise
            yield Param(role, (heads, self.hidden_size), "plain", fusion=fusion)
        for role, rows in zip(CONVOLUTIONS, (keys, keys, values), strict=True):
            yield Param(role, (rows, 1, self.linear_conv_kernel_dim), "plain")
        yield Param("delta_log_decay", (heads,), "plain")
        yield Param("delta_step_bias", (heads,), "plain")
        norm = self._norm("delta_norm", self.linear_value_head_dim)
        yield norm._replace(gain="zero_centered" if self.zero_centered_gated_norm else "plain")
        yield self._output("delta_out", values, bias=False)


def key_heads(net: DeltaNet) -> int:
    return net.linear_num_key_heads


MIXERS = [DeltaNet]
