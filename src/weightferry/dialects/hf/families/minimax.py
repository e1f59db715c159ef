"""MiniMax-M2: Mixtral's names, a biased sigmoid router, and norms that span all heads."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.families.mistral import MIXTRAL
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Rule, renamed_on_loading
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Size

_BIAS = "e_score_correction_bias"
# Read by the code that the releases ship, and by SGLang.
_SERVED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
}


def _read_rotary_dim(cfg: TypedConfig, features: Features) -> Values:
    """The releases count the rotated rows. transformers prefers a fraction, where one is stated."""
    rows = cfg.get("rotary_dim", Size)
    places = (cfg.get(key, Values, {}) for key in ("rope_scaling", "rope_parameters"))
    key = "partial_rotary_factor"
    if not rows or key in cfg or any(key in place for place in places):
        return {}
    return {key: rows / features["head_dim"]}


MINIMAX_M2 = Family(
    model_type="minimax_m2",
    causal_class="MiniMaxM2ForCausalLM",
    bare_class="MiniMaxM2Model",
    classifiers={},
    released_module="modeling_minimax_m2",
    defaults={"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 196608}
    | {"num_experts_per_tok": 8},
    settings=[
        blocks.DECODER,
        rope(5e6, default_fraction=1.0),
        Derived(_read_rotary_dim, lambda a: {"rotary_dim": a.rotary_dim, **_SERVED}),
        Fixed(qk_norm=True, qk_norm_across_heads=True, router_score="sigmoid", router_bias=True),
        Carry("num_local_experts", "num_experts", also=["num_experts"]),
        Carry("intermediate_size", "moe_intermediate_size"),
        Carry("num_experts_per_tok"),
        *(Switch(key, value) for key, value in _SERVED.items()),
    ],
    rules=[
        *renamed_on_loading(Rule(f"{LAYER}block_sparse_moe.{_BIAS}", "router_bias")),
        Rule(f"{LAYER}mlp.{_BIAS}", "router_bias"),
        *MIXTRAL.rules,
    ],
    admits=lambda a: a.num_experts > 0 and a.qk_norm_across_heads,
)

FAMILIES = [MINIMAX_M2]
