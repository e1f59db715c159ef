"""Kimi delta attention, the linear attention of GLM-5.3-Flash."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.blocks.base import Residual
from weightferry.model.features import Feature, Layers, Size
from weightferry.model.params import QKV, Fusion, Param

PROJECTIONS = Fusion(QKV, "kimi_")
CONVOLUTIONS = tuple(f"{role}_conv" for role in PROJECTIONS.roles)


class KimiDelta(Residual, frozen=True, kw_only=True):
    """A delta net in which each channel of a head has its own decay."""

    title: ClassVar = "Kimi delta attention"
    placed_by: ClassVar = {"kimi_delta_layers": Feature(Layers, ())}
    norm_roles: ClassVar = AnyAttention.norm_roles

    linear_num_heads: Size
    linear_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    linear_lower_bound: float | None = None  # of the logarithm of the decay

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return layer in features.kimi_delta_layers

    def _branch(self) -> Iterator[Param]:
        heads, size = self.linear_num_heads, self.linear_head_dim
        width = heads * size
        for role in PROJECTIONS.roles:
            yield Param(role, (width, self.hidden_size), "matrix", fusion=PROJECTIONS)
        for role in CONVOLUTIONS:
            yield Param(role, (width, 1, self.linear_conv_kernel_dim), "plain")
        for gate in ("kimi_forget", "kimi_gate"):
            yield Param(f"{gate}_down", (size, self.hidden_size), "plain")
            yield Param(f"{gate}_up", (width, size), "plain")
        yield Param("kimi_step_bias", (width,), "exact")
        yield Param("kimi_log_decay", (heads,), "exact")
        yield Param("kimi_beta", (heads, self.hidden_size), "plain")
        yield self._norm("kimi_norm", size)
        yield self._output("kimi_out", width, bias=False)


MIXERS = [KimiDelta]
