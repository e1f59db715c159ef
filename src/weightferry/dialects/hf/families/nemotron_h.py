"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba, attention, an MLP or experts."""

import re
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from weightferry.dialects.common import layer_pattern
from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.family import Family
from weightferry.errors import DamagedError
from weightferry.mapping.rules import Fuse, Rule, renamed_on_loading, under, write_weights
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks.mamba import CONVOLUTIONS, PROJECTIONS
from weightferry.model.blocks.mlp import FeedForward
from weightferry.model.blocks.prediction import PredictionNorm
from weightferry.tensors import Tensor

_LAYER = "backbone.layers.{layer}."
_PATTERN, _PREDICTION_PATTERN = "hybrid_override_pattern", "mtp_hybrid_override_pattern"
_LETTERS = {
    **dict.fromkeys(("linear_attention", "mamba"), "M"),
    **dict.fromkeys(("full_attention", "attention"), "*"),
    "mlp": "-",
    "moe": "E",
}


def _letters(cfg: TypedConfig, pattern_key: str, *list_keys: str) -> str:
    """The releases have a pattern. transformers 5 saves a list, and prefers it."""
    pattern, *lists = cfg.get(pattern_key, str, ""), *(cfg.get(k, list[str]) for k in list_keys)
    kinds = next(filter(None, lists), None)
    return "".join(_LETTERS.get(kind, "?") for kind in kinds) if kinds else str(pattern)


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    cfg.raw("num_hidden_layers")  # the class ignores it
    if not (letters := _letters(cfg, _PATTERN, "layers_block_type", "layer_types")):
        way_out = cfg.way_out(f"Pass --set {_PATTERN}=VALUE.")
        raise DamagedError(cfg.where, f"it does not state {_PATTERN}", way_out)
    values = layer_pattern.features_of(letters, cfg, _PATTERN)
    prediction = _letters(cfg, _PREDICTION_PATTERN, "mtp_layers_block_type") or "*E"
    count = min(cfg.get("num_nextn_predict_layers", int, 0), 1)  # it is used repeatedly
    if count and prediction != layer_pattern.of_prediction(letters):
        cfg.object_to(_PREDICTION_PATTERN, prediction)
    experts = cfg.get("n_routed_experts", int, 8) if layer_pattern.EXPERTS in letters else 0
    return values | {"num_nextn_predict_layers": count, "num_experts": experts}


def _write_layers(a: Architecture) -> Values:
    letters = layer_pattern.letters_of(a)
    values: Values = {_PATTERN: letters, "num_hidden_layers": len(letters)}
    if a.num_nextn_predict_layers:
        values["num_nextn_predict_layers"] = a.num_nextn_predict_layers
        values[_PREDICTION_PATTERN] = layer_pattern.of_prediction(letters)
    return values | ({"n_routed_experts": a.num_experts} if a.num_experts else {})


_MOST_IN_FLOAT32 = 3.4e38


def _check_step_limit(cfg: TypedConfig, features: Features) -> Values:
    for key in ("time_step_limit", "mamba_dt_limit"):
        lowest, highest = cfg.get(key, tuple[float, Any], (0, inf))
        # JSON has no infinity, so the releases spell it in several ways, 1e308 among them.
        is_huge = isinstance(highest, float) and highest > _MOST_IN_FLOAT32
        if lowest > 0 or not (is_huge or highest in (None, "Infinity", {"__float__": "Infinity"})):
            cfg.object_to(key, cfg.raw(key))
    return {}


def _from_stored(name: str, a: Architecture) -> str:
    """The prediction layer is stored as two layers, which each have a `norm`."""
    if match := re.fullmatch(r"mtp\.layers\.([01])\.(.*)", name):
        rest = "mlp_" + match[2] if match[1] == "1" and match[2].startswith("norm.") else match[2]
        return _LAYER.format(layer=a.num_hidden_layers) + rest
    return name


def _write_tensors(
    rules: Sequence[Rule], weights: Mapping[Weight, Tensor], model: Model
) -> dict[str, Tensor]:
    a = model.architecture
    decoder = {
        weight: t for weight, t in weights.items() if weight.layer not in a.prediction_layers
    }
    tensors, halves = write_weights(rules, decoder, a), list[dict[Weight, Tensor]](({}, {}))
    for weight in (weight for weight in weights if weight not in decoder):
        second = isinstance(a.block_of(weight), FeedForward | PredictionNorm)
        halves[second][weight] = weights[weight]
    for number, half in enumerate(halves):
        for name, tensor in write_weights(rules, half, a).items():
            tensors[re.sub(r".*layers\.\d+\.", f"mtp.layers.{number}.", name)] = tensor
    return tensors


_SETTINGS = Table(
    *map(Carry, ("vocab_size", "hidden_size", "max_position_embeddings")),
    # transformers never ties this class's head, and would make up a random one if none is stored.
    Derived(Carry("tie_word_embeddings").read, lambda a: {"tie_word_embeddings": False}),
    Derived(_read_layers, _write_layers),
    Carry("layer_norm_epsilon", "norm_eps"),
    Carry("num_attention_heads"),
    Carry("num_key_value_heads", default=lambda f: f["num_attention_heads"]),
    Carry("head_dim", default=lambda f: 128),
    Carry("intermediate_size"),
    Carry("mlp_hidden_act", "hidden_act", spelling=blocks.ACTIVATIONS),
    Fixed(positions="none", gated_mlp=False),
    Carry("mamba_num_heads"),
    Carry("mamba_head_dim"),
    Carry("ssm_state_size"),
    Carry("n_groups", "mamba_num_groups", default=lambda f: 8, also=["mamba_n_groups"]),
    Carry("conv_kernel", also=["mamba_d_conv"]),
    Carry("use_conv_bias", default=lambda f: True, also=["mamba_conv_bias"]),
    Derived(lambda cfg, features: {"mamba_norm_eps": features["norm_eps"]}),
    Derived(_check_step_limit),
    Switch("mamba_hidden_act", "silu", "swish"),
    *(Switch(key, False) for key in ("use_bias", "mlp_bias", "attention_bias")),
    Switch("sliding_window"),
    Table(
        *map(Carry, ("moe_intermediate_size", "moe_latent_size", "num_experts_per_tok")),
        *map(Carry, ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")),
        Carry("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
        Derived(writer=lambda a: {"n_shared_experts": 1}),
        Fixed(router_score="sigmoid", router_bias=True),
        when="num_experts",
    ),
)

_RULES = [
    Rule("backbone.embeddings.*", "embedding"),
    *under(
        _LAYER,
        Rule("norm.*", "attention_norm"),
        Rule("norm.*", "mlp_norm"),
        Rule("enorm.*", "next_embedding_norm"),
        Rule("hnorm.*", "next_hidden_norm"),
        Rule("eh_proj.*", "next_projection"),
        Rule("final_layernorm.*", "next_final_norm"),
    ),
    *under(
        _LAYER + "mixer.",
        Rule("in_proj.*", *PROJECTIONS, via=[Fuse()]),
        Rule("conv1d.*", *CONVOLUTIONS, via=[Fuse()]),
        Rule("A_log", "mamba_log_decay"),
        Rule("dt_bias", "mamba_step_bias"),
        Rule("D", "mamba_skip"),
        Rule("norm.*", "mamba_norm"),
        Rule("out_proj.*", "mamba_out"),
        *(Rule(f"{role}_proj.*", role) for role in ("q", "k", "v", "up", "down")),
        Rule("o_proj.*", "attention_out"),
        Rule("gate.*", "router"),
        Rule("gate.e_score_correction_bias", "router_bias"),
        Rule("fc1_latent_proj.*", "latent_down"),
        Rule("fc2_latent_proj.*", "latent_up"),
        Rule("experts.{expert}.up_proj.*", "expert_up"),
        Rule("experts.{expert}.down_proj.*", "expert_down"),
        Rule("experts.up_proj", "expert_up"),  # transformers 5 holds experts stacked
        Rule("experts.down_proj", "expert_down"),
        Rule("shared_experts.up_proj.*", "shared_up"),
        Rule("shared_experts.down_proj.*", "shared_down"),
    ),
    Rule("backbone.norm_f.*", "final_norm"),
    *blocks.HEAD_RULES,
]
_ALSO_READ = [
    Rule("backbone.embedding.*", "embedding"),  # some releases of transformers save it so
    Rule(_LAYER + "mlp_norm.*", "mlp_norm"),  # as `_from_stored` names it
]
# transformers 5 has these names in memory, and so have trainers' files.
_IN_MEMORY = [rule.renamed(rule.name.replace("backbone.", "model.")) for rule in _RULES]

NEMOTRON_H = Family(
    model_type="nemotron_h",
    causal_class="NemotronHForCausalLM",
    bare_class="NemotronHModel",
    classifiers={},
    prefix="backbone.",
    released_module="modeling_nemotron_h",
    defaults={
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "num_experts_per_tok": 2,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
    },
    settings=[_SETTINGS],
    rules=[*renamed_on_loading(*_RULES, *_ALSO_READ), *_IN_MEMORY],
    admits=lambda a: (
        a.has_single_blocks and bool(a.shared_expert_intermediate_size or not a.num_experts)
    ),
    from_stored=_from_stored,
    write_tensors=_write_tensors,
)

FAMILIES = [NEMOTRON_H]
