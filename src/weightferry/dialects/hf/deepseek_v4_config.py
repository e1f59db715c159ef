"""DeepSeek-V4's config, as its releases spell it and as transformers saves it."""

from typing import Literal

import msgspec

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.experts import shared_experts
from weightferry.dialects.hf.rope import stated_rope
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Positive, Size

_LIGHT, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_TYPES = {0: "sliding_attention", 4: _LIGHT, 128: _HEAVY}  # by the ratio that stands for each


def _read_compression(cfg: TypedConfig, features: Features) -> Values:
    """Either list may go on past the last layer, with entries for prediction layers."""
    whole = cfg.get("compress_ratios", list[int], [])  # a `Literal` would not take 4.0
    ratios = cfg.typed("compress_ratios", whole, list[Literal[0, 4, 128]])
    types = cfg.get("layer_types", list[str]) or [_TYPES[ratio] for ratio in ratios]
    depth = features["num_hidden_layers"]
    types = types or [_LIGHT if i > 2 and i % 2 else _HEAVY for i in range(depth)]
    if len(types) < depth or not set(types) <= set(_TYPES.values()):
        cfg.object_to("layer_types", types)
    if set(types[depth:]) - {_TYPES[0]} and features["num_nextn_predict_layers"]:
        cfg.object_to("compress_ratios", ratios)
    rates = cfg.get("compress_rates", dict[str, Size], {})
    return {
        "lightly_compressed_layers": features.layers(lambda i: types[i : i + 1] == [_LIGHT]),
        "heavily_compressed_layers": features.layers(lambda i: types[i : i + 1] == [_HEAVY]),
        "light_compress_rate": cfg.get("compress_rate_csa", Size, rates.get(_LIGHT, 4)),
        "heavy_compress_rate": cfg.get("compress_rate_hca", Size, rates.get(_HEAVY, 128)),
    }


def _write_compression(a: Architecture) -> Values:
    ratios = dict.fromkeys(range(a.prediction_layers.stop), 0)
    ratios |= dict.fromkeys(a.lightly_compressed_layers, 4)
    ratios |= dict.fromkeys(a.heavily_compressed_layers, 128)
    rates = {_LIGHT: a.light_compress_rate, _HEAVY: a.heavy_compress_rate}
    return {"compress_ratios": list(ratios.values()), "compress_rates": rates}


def _read_hash_layers(cfg: TypedConfig, features: Features) -> Values:
    types = features.per_layer("mlp_layer_types", Literal["hash_moe", "moe"])
    count = cfg.get("num_hash_layers", Count, 3)
    hashed = features.layers(lambda i: types[i] == "hash_moe" if types else i < count)
    return {"hash_routed_layers": hashed, "hash_vocab_size": features["vocab_size"]}


def _write_hash_layers(a: Architecture) -> Values:
    hashed, layers = a.hash_routed_layers, range(a.num_hidden_layers)
    if hashed == tuple(layers[: len(hashed)]):
        return {"num_hash_layers": len(hashed)}
    return {"mlp_layer_types": ["hash_moe" if layer in hashed else "moe" for layer in layers]}


def _read_rope(cfg: TypedConfig, features: Features) -> Values:
    """Only compressed layers are scaled. transformers saves them and the others apart."""
    given = stated_rope(cfg)
    main = {"rope_theta": cfg.get("rope_theta", Positive, 10000.0)}
    compress = {"attention_factor": 1.0} | given
    compress["rope_theta"] = cfg.get("compress_rope_theta", Positive, 160000.0)
    if "main" in given and "compress" in given:
        main, compress = (cfg.typed(key, given[key], Values) for key in ("main", "compress"))
    length = compress.get(ORIGINAL_LENGTH) or features["max_position_embeddings"]
    if read_scaling(cfg, main, length):
        cfg.object_to("rope_parameters", given)
    rows = cfg.get("qk_rope_head_dim", Size, features["head_dim"] // 8)
    fraction = cfg.get("partial_rotary_factor", Positive)
    return {
        "rope_theta": main.get("rope_theta"),
        "compress_rope_theta": compress.get("rope_theta"),
        "rope_scaling": read_scaling(cfg, compress, length),
        "qk_rope_head_dim": int(features["head_dim"] * fraction) if fraction else rows,
    }


def _write_rope(a: Architecture) -> Values:
    return {
        "rope_theta": a.rope_theta,
        "compress_rope_theta": a.compress_rope_theta,
        "rope_scaling": msgspec.to_builtins(a.rope_scaling),
        "qk_rope_head_dim": a.rotary_dim,
    }


HYPER_CONNECTIONS = Table(
    Fixed(hyper_connections=True), Carry("hc_mult"), Carry("hc_sinkhorn_iters"), Carry("hc_eps")
)

DEFAULTS = (
    {"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
    | {"index_topk": 512, "index_n_heads": 64, "index_head_dim": 128, "sliding_window": 128}
    | {"num_experts_per_tok": 6, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
    | {"scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "num_nextn_predict_layers": 1}
    | {"max_position_embeddings": 1048576}
)
_SAME_NAMES = """
    head_dim q_lora_rank o_groups o_lora_rank sliding_window index_topk index_n_heads index_head_dim
    moe_intermediate_size num_experts_per_tok routed_scaling_factor swiglu_limit
    num_nextn_predict_layers
"""

SETTINGS = [
    blocks.SIZES,
    blocks.HIDDEN_ACT,
    *map(Carry, _SAME_NAMES.split()),
    Fixed(compressed_attention=True, num_key_value_heads=1, learned_stream_join=True),
    Derived(_read_compression, _write_compression),
    Derived(_read_rope, _write_rope),
    HYPER_CONNECTIONS,
    Carry("n_routed_experts", "num_experts", also=["num_local_experts"]),
    Carry("moe_intermediate_size", "intermediate_size"),
    Carry("scoring_func", "router_score"),
    Fixed(router_bias=True),
    shared_experts("n_shared_experts"),
    Derived(_read_hash_layers, _write_hash_layers),
    # transformers ignores these, and the code of the releases does not.
    Switch("n_shared_experts", 1),
    Switch("norm_topk_prob", True),
    Derived(writer=lambda a: {"norm_topk_prob": True, "topk_method": "noaux_tc"}),
    Switch("mlp_bias", False),
]
