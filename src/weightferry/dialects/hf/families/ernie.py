"""ERNIE 4.5's mixture of experts, whose router adds a bias to softmax scores."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.experts import shared_experts
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rules import AddAxes, Rule, renamed_on_loading
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size

_FIRST, _LAST, _STEP = "moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval"
_BIAS = "moe_statics.e_score_correction_bias"
_PREDICTS = PRIVATE + "prediction_layer"  # the config declares one even when it is not stored

_PREDICTION_RULES = [
    Rule("model.mtp_emb_norm.0.*", "dense_next_embedding_norm"),
    Rule("model.mtp_hidden_norm.0.*", "dense_next_hidden_norm"),
    Rule("model.mtp_linear_proj.0.*", "dense_next_projection"),
    *(
        Rule(rule.name.replace(LAYER, "model.mtp_block.0."), f"dense_{rule.roles[-1]}")
        for rule in blocks.DECODER_RULES
        if rule.name.startswith(LAYER)
    ),
]


def _read_dense_layers(cfg: TypedConfig, features: Features) -> Values:
    first, last, step = cfg.get(_FIRST, int, 1), cfg.get(_LAST, int, -1), cfg.get(_STEP, Size, 1)
    last = features["num_hidden_layers"] if last == -1 else last
    return {"dense_layers": features.layers(lambda i: (i + 1) % step or not first <= i <= last)}


def _write_dense_layers(a: Architecture) -> Values:
    sparse = [layer for layer in range(a.num_hidden_layers) if a.has_experts(layer)] or [0]
    step = sparse[1] - sparse[0] if len(sparse) > 1 else 1
    return {_FIRST: sparse[0], _LAST: sparse[-1], _STEP: step}


ERNIE4_5_MOE = Family(
    model_type="ernie4_5_moe",
    causal_class="Ernie4_5_MoeForCausalLM",
    bare_class="Ernie4_5_MoeModel",
    classifiers={},
    defaults={"num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"tie_word_embeddings": True, "moe_num_shared_experts": 2},
    settings=[
        blocks.DECODER,
        rope(500000.0),
        Fixed(rope_interleaved=True, router_bias=True),
        Carry("moe_num_experts", "num_experts", also=["num_experts"]),
        Carry("moe_intermediate_size"),
        Carry("moe_k", "num_experts_per_tok", default=lambda f: 6, also=["num_experts_per_tok"]),
        shared_experts("moe_num_shared_experts", least=0),
        Derived(_read_dense_layers, _write_dense_layers),
        Carry(_PREDICTS, "dense_prediction_layer"),
        Switch("use_bias", False),
        Switch("moe_norm_min", 1e-12),
    ],
    rules=[
        *blocks.DECODER_RULES,
        *blocks.EXPERT_RULES,
        *blocks.mlp("mlp.shared_experts.", "shared_"),
        *renamed_on_loading(Rule(f"{LAYER}mlp.{_BIAS}", "router_bias", via=[AddAxes(1)])),
        Rule(f"{LAYER}mlp.gate.{_BIAS}", "router_bias", via=[AddAxes(1)]),
        *_PREDICTION_RULES,
    ],
    seen_in_names=lambda names: {_PREDICTS: any(".mtp_block." in name for name in names)},
    admits=lambda a: a.num_experts > 0 and a.router_bias and a.router_score == "softmax",
)

FAMILIES = [ERNIE4_5_MOE]
