"""What the forks of Megatron-LM call their settings. We read these names and never write them.

They are those of ms-swift, slime, miles, Pai-Megatron-Patch, MindSpeed and Megatron-DeepSpeed.
"""

import json
import re
from contextlib import suppress

from weightferry.dialects.megatron.settings import releases
from weightferry.dialects.megatron.settings.rope import STOCK_BASE, with_amplitude
from weightferry.errors import DamagedError, show
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.mapping.settings import Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Positive, Size
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

BASE_KEYS = ("rope_base", "rope_theta")
# MindSpeed's spec for Qwen3 builds the stock layer with its own norm kernels.
PLAIN_SPEC = ["mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec"]

_ROPE_SWITCH = re.compile(r"(use|apply|enable|with)_(rope|rotary)(_(pos_)?emb(eddings?)?)?")
_MEANS_UNSET = {
    "vocab_size": -1,
    "moe_layer_freq": -1,
    "num_experts": [1],
    "q_lora_rank": 0,
}


def without_placeholders(args: Values) -> Values:
    """Leave out the values with which a fork says that a setting is not in use."""
    cfg = TypedConfig(args, "args")
    unset = {key for key, value in _MEANS_UNSET.items() if args.get(key) == value}
    if cfg.has_key("compress_rope_theta"):  # MindSpeed uses these two for DeepSeek V4 alone
        unset |= {"rope_theta", "sliding_window_size"}
    own_base = any(args.get(key) for key in BASE_KEYS if key not in unset)
    if own_base and args.get("rotary_base") == STOCK_BASE:
        unset.add("rotary_base")
    if releases.is_slime(cfg):  # it takes over every argument of SGLang's request router
        unset |= {key for key in args if str(key).startswith("router_")}
    values = args | dict.fromkeys(unset & args.keys())
    if isinstance(counts := values.get("num_experts"), list) and len(counts) == 1:
        values["num_experts"] = counts[0]  # Megatron-DeepSpeed may give one for each layer
    return values


def has_own_scaling(cfg: TypedConfig) -> bool:
    """In a model config, `rope_scaling` is the stock switch for Llama 3's."""
    return cfg.raw("rope_scaling") not in (None, True, False, "", {}) or bool(
        cfg.raw("rope_scaling_type")
    )


def added_tokens(cfg: TypedConfig) -> tuple[str, ...]:
    """ms-swift adds these to the base's tokenizer."""
    tokens = cfg.get("new_special_tokens", str | tuple[str, ...], ())
    return (tokens,) if tokens and isinstance(tokens, str) else tuple(tokens)


def _check_rope_switches(cfg: TypedConfig, features: Features) -> Values:
    """Such a switch changes the model by being off, too."""
    for key in filter(_ROPE_SWITCH.fullmatch, cfg.unread()):
        if (value := cfg.raw(key)) is not None and bool(value) != (features["positions"] == "rope"):
            cfg.object_to(key, value)
    return {}


def _read_positions(cfg: TypedConfig, features: Features) -> Values:
    """Pai-Megatron-Patch's legacy models rotate inside their attention."""
    if cfg.get("use_mistral_rotary_position_embeddings", bool):
        return {"positions": "rope"}
    factor = cfg.get("rotary_scale_factor", Positive, 1)
    if not cfg.get("use_llama2_rotary_position_embeddings", bool):
        if factor != 1:
            cfg.object_to("rotary_scale_factor", factor)
        return {}
    return {"positions": "rope"} | ({"rope_scaling": LinearScaling(factor)} if factor != 1 else {})


def _read_transformers_scaling(cfg: TypedConfig, features: Features) -> Values:
    """ms-swift keeps transformers' `rope_scaling`, and lets transformers compute with it."""
    given = cfg.raw("rope_scaling")
    if not given or "rope_scaling" in cfg.corrections.features:
        return {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not isinstance(given, dict):
        cfg.object_to("rope_scaling", given)
        return {}
    # transformers 5 computes with a base that it finds here, and 4 with the model's.
    inner, outer = given.get("rope_theta"), features["rope_theta"]
    if inner and inner != outer and "rope_theta" not in cfg.corrections.features:
        both = f"the RoPE base is {show(outer)}, but rope_scaling has {show(inner)}"
        raise DamagedError(
            cfg.where, both, cfg.way_out("Say which holds with --set rope_theta=VALUE.")
        )
    length = given.get(ORIGINAL_LENGTH) or features["max_position_embeddings"]
    scaling = read_scaling(cfg, given, length)
    return {"rope_scaling": scaling} if scaling else {}


def _read_mindspeed_scaling(cfg: TypedConfig, features: Features) -> Values:
    kind = cfg.get("rope_scaling_type", str, "").lower()
    scaling: RopeScaling
    if not kind or "rope_scaling" in cfg.corrections.features:
        return {}
    if kind == "llama3":
        scaling = Llama3Scaling(
            cfg.get("rope_scaling_factor", Positive, 8.0),
            cfg.get("low_freq_factor", float, 1.0),
            cfg.get("high_freq_factor", float, 4.0),
            cfg.get(ORIGINAL_LENGTH, Size, 8192),
        )
    elif kind == "yarn":
        scaling = _read_mindspeed_yarn(cfg)
    else:
        cfg.object_to("rope_scaling_type", kind)
        return {}
    if features["rope_scaling"] not in (None, scaling):  # it would apply both
        cfg.object_to("rope_scaling_type", kind)
    return {"rope_scaling": scaling}


def _read_mindspeed_yarn(cfg: TypedConfig) -> YarnScaling:
    """MindSpeed and MindSpeed-LLM each have a name for the factor, and the latter renamed two."""
    factor = cfg.get("yarn_scaling_factor", Positive, 1.0)
    fast, slow = (
        cfg.get(f"rope_scaling_{key}", float) or cfg.get(key, float, default)
        for key, default in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    yarn = YarnScaling(
        factor if factor != 1 else cfg.get("rope_scaling_factor", Positive, 1.0),
        cfg.get(f"rope_scaling_{ORIGINAL_LENGTH}", Size, 4096),
        fast,
        slow,
    )
    mscale = cfg.get("rope_scaling_mscale", float, 1.0)
    return with_amplitude(yarn, mscale, cfg.get("rope_scaling_mscale_all_dim", float, 0.0))


def _read_window(cfg: TypedConfig, features: Features) -> Values:
    window = cfg.get("sliding_window", int, 0)
    if "sliding_window" in cfg.corrections.features:
        return {}
    length = cfg.get("seq_length", Size, 0)
    if window <= 0:
        # In two of its modes, MindSpeed's kernel sees only this many earlier tokens.
        if cfg.raw("sparse_mode") in (0, 4) and 0 < cfg.get("pre_tockens", int, 0) < length - 1:
            cfg.object_to("pre_tockens", cfg.raw("pre_tockens"))
        return {}
    if releases.is_mindspeed(cfg) and length > window:
        return {"sliding_window": window + 1}  # its kernel does not count the current token
    return {"sliding_window": window}


def _read_dense(cfg: TypedConfig, features: Features) -> Values:
    hidden, values = features["hidden_size"], Values()
    if groups := cfg.get("num_key_value_heads", Size):
        values["num_key_value_heads"] = groups
    if fraction := cfg.get("partial_rotary_factor", float):
        values["partial_rotary_factor"] = fraction
    if cfg.get("add_dense_bias", bool):
        values["attention_out_bias"] = True
    if cfg.get("add_rmsnorm_offset", bool):
        values["zero_centered_norms"] = True
    for key, activation in (("geglu", "gelu"), ("gelu_tanh", "gelu_tanh")):
        if cfg.get(key, bool):
            values |= {"hidden_act": activation, "gated_mlp": True}
    if scalar := cfg.get("query_pre_attn_scalar", Positive):
        values["attention_scale"] = scalar**-0.5
    if cap := cfg.get("output_logit_softcapping", float):
        values["final_logit_softcapping"] = cap
    if depth := cfg.get("scale_depth", float):
        values["residual_scale"] = depth / features["num_hidden_layers"] ** 0.5
    embedding = (
        (cfg.get("embedding_multiplier_scale", float) or 1)
        * (cfg.get("scale_emb", float) or 1)
        * (hidden**0.5 if cfg.get("input_embeds_norm", bool) else 1)
    )
    logit = (
        (cfg.get("output_multiplier_scale", float) or 1)
        * cfg.get("dim_model_base", Positive, hidden)
        / hidden
    )
    scales = {"embedding_scale": embedding, "logit_scale": logit}
    return values | {name: scale for name, scale in scales.items() if scale != 1}


def _read_experts(cfg: TypedConfig, features: Features) -> Values:
    values = Values()
    size = cfg.get("moe_intermediate_size", Size, features["moe_intermediate_size"])
    values["moe_intermediate_size"] = size
    if shared := cfg.get("n_shared_experts", int):
        values["shared_expert_intermediate_size"] = shared * size
    if any([cfg.get("use_shared_expert_gate", bool), cfg.get("shared_expert_gate", bool)]):
        values["shared_expert_gate"] = True
    if first := cfg.get("first_k_dense_replace", int):
        dense = set(features["dense_layers"])
        values["dense_layers"] = features.layers(lambda i: i < first or i in dense)
    return values


def _read_router(cfg: TypedConfig, features: Features) -> Values:
    """MindSpeed chooses how to route by the name of the load balancing."""
    kind, values = cfg.raw("moe_router_load_balancing_type"), Values()
    normalises = cfg.get("norm_topk_prob", bool, False)
    if kind == "softmax_topk":
        values["norm_topk_prob"] = normalises
    elif normalises and not features["norm_topk_prob"]:
        if kind == "aux_loss":
            values["norm_topk_prob"] = True
        elif "norm_topk_prob" not in cfg.corrections.features:
            cfg.object_to("norm_topk_prob", True)
    factor, groups = cfg.get("routed_scaling_factor", float), cfg.get("topk_group", int)
    if kind in ("none", "noaux_tc"):  # the other kinds that we read do not use these two
        if factor:
            values["routed_scaling_factor"] = factor
        if groups:
            ranks = cfg.get("expert_model_parallel_size", Size, 1)
            values |= {
                "n_group": cfg.get("n_group", Size, ranks),
                "topk_group": groups,
                "experts_scored_per_group": features["num_experts_per_tok"] // groups,
            }
    elif factor not in (None, 1, features["routed_scaling_factor"]):
        cfg.object_to("routed_scaling_factor", factor)
    return values


TRANSFORMERS_SCALING = Derived(_read_transformers_scaling)

# It goes after the stock settings, which a fork's own ones override.
TABLE = Table(
    Derived(_read_positions),
    Derived(_check_rope_switches),
    TRANSFORMERS_SCALING,
    Derived(_read_mindspeed_scaling),
    Derived(_read_window),
    Derived(_read_dense),
    Table(
        Derived(_read_experts),
        Derived(_read_router),
        Switch("fix_router", False),
        Switch("num_zero_experts", 0),
        when="num_experts",
    ),
    Switch("custom_model_provider_path", ""),
    Switch("use_alibi_position_embeddings", False),
    Switch("use_parallel_residual", False),
    Switch("parallel_attn", False),
    Switch("use_normhead", False),
    Switch("sliding_window_size", 0),
    Switch("attention_head_type", "multihead"),
    Switch("multi_head_latent_attention", False),
    Switch("dynamic_factor", 1),
    Switch("cla_share_factor", 1),
    Switch("share_kvstates", False),
    Switch("noop_layers", "", set()),
)
