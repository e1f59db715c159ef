"""The mixture of experts."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from msgspec.structs import replace

from weightferry.model.blocks.mlp import FeedForward
from weightferry.model.features import ByLayer, Count, Feature, HasBias, Layers, Positive, Size
from weightferry.model.params import Param


class Experts(FeedForward, frozen=True, kw_only=True):
    """A router sends each token through a few of many MLPs, and perhaps through a shared one."""

    title: ClassVar = "experts"
    placed_by: ClassVar = {
        "num_experts": Feature(Count, 0),
        "dense_layers": Feature(Layers, ()),  # those that have a dense MLP instead
    }
    layer_lists: ClassVar = {"hash_routed_layers": {"routes_by_token": True}}
    decoder_only_lists: ClassVar = ("hash_routed_layers",)

    num_experts: Size
    moe_intermediate_size: Size
    moe_latent_size: Size | None = None  # the routed experts work on a projection of this size
    shared_expert_intermediate_size: Size | None = None
    shared_expert_gate: bool = False
    # The routed and the shared experts each have a norm of their own before and after them.
    separate_expert_norms: bool = False
    num_experts_per_tok: Count = 0
    router_score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    norm_topk_prob: bool = True  # the chosen experts' scores sum to one
    routed_scaling_factor: Positive = 1.0
    router_bias: bool = False  # is added to the scores, but only to choose the experts
    router_logit_bias: HasBias = False  # the router's matrix has an ordinary bias
    # The router norms the layer's input by itself, and has a learned scale for each expert.
    learned_router_scales: bool = False
    router_scales_input: bool = False  # the score multiplies an expert's input, not its output
    n_group: Size = 1  # experts are chosen from the best `topk_group` of these groups,
    topk_group: Size = 1
    experts_scored_per_group: Count = 2  # which are ranked by the sum of this many scores
    routes_by_token: ByLayer = False  # a table of token ids chooses the experts, and not the scores
    hash_vocab_size: Size | None = None  # the rows of that table, which is never padded

    def __post_init__(self) -> None:
        if not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError("num_experts_per_tok must be between 1 and num_experts")
        if self.routes_by_token and not self.hash_vocab_size:
            raise ValueError("it has hash_routed_layers but no hash_vocab_size")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.num_experts) and layer not in features.dense_layers

    def params(self) -> Iterator[Param]:
        for param in super().params():
            is_of_routed = self.separate_expert_norms and param.role == self.norm_roles[0]
            yield param._replace(role="routed_norm") if is_of_routed else param

    def _branch(self) -> Iterator[Param]:
        yield from self._router()
        yield from self._routed_experts()
        if self.separate_expert_norms:
            yield self._norm("routed_out_norm")
        if self.shared_expert_intermediate_size:
            yield from self._shared_expert(self.shared_expert_intermediate_size)

    def _router(self) -> Iterator[Param]:
        if self.learned_router_scales:
            yield Param("router_input_scale", (self.hidden_size,), "plain")
            yield Param("router_expert_scale", (self.num_experts,), "plain")
        yield Param("router", (self.num_experts, self.hidden_size), "plain", self.router_logit_bias)
        if self.routes_by_token:
            rows = self.hash_vocab_size or 0
            yield Param("token_experts", (rows, self.num_experts_per_tok), "exact")
        elif self.router_bias:  # its values differ by less than 16 bits can tell apart
            yield Param("router_bias", (self.num_experts,), "exact")

    def _routed_experts(self) -> Iterator[Param]:
        latent = self.moe_latent_size
        inner = replace(self, hidden_size=latent or self.hidden_size)
        each = inner._mlp("expert_", self.moe_intermediate_size)
        if latent:
            yield Param("latent_down", (latent, self.hidden_size), "matrix", self.mlp_bias)
            each = [param._replace(absorbs=None) for param in each]  # `latent_up` does that
        for expert in range(self.num_experts):
            yield from (param._replace(expert=expert) for param in each)
        if latent:
            yield self._output("latent_up", latent, bias=self.mlp_bias)

    def _shared_expert(self, width: int) -> Iterator[Param]:
        if self.separate_expert_norms:
            yield self._norm("shared_norm")
        yield from self._mlp("shared_", width)
        if self.shared_expert_gate:
            yield Param("shared_router", (1, self.hidden_size), "plain")
        if self.separate_expert_norms:
            yield self._norm("shared_out_norm")

    def roles_absorbing(self, multiplier: str) -> set[str]:
        """A norm after the experts would cancel a scale in them."""
        return set() if self.separate_expert_norms else super().roles_absorbing(multiplier)

    def in_effect(self, length: int) -> Self:
        idle = [] if self.shared_expert_intermediate_size else ["shared_expert_gate"]
        if not self.routes_by_token:
            idle.append("hash_vocab_size")
        if self.topk_group >= self.n_group:
            idle += "n_group", "topk_group", "experts_scored_per_group"
        return self._with_defaults(*idle)


FEED_FORWARDS = [Experts]
