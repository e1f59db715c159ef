"""The model-wide settings that Megatron's `args` and its model config spell alike.

A setting that no table reads is judged by its name. See `no_effect`.
"""

from weightferry.mapping.settings import (
    Carry,
    Derived,
    Features,
    Spelling,
    Switch,
    Table,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Layers, Size

VARIANT = "experimental_attention_variant"  # chooses delta nets, or a kind of sparse attention


def _read_biases(cfg: TypedConfig, features: Features) -> Values:
    everywhere = cfg.get("add_bias_linear", bool, True)
    qkv = cfg.get("add_qkv_bias", bool, False) or everywhere
    return {"qkv_bias": qkv, "attention_out_bias": everywhere, "mlp_bias": everywhere}


def _write_biases(a: Architecture) -> Values:
    return {"add_bias_linear": a.attention_out_bias or a.mlp_bias, "add_qkv_bias": a.qkv_bias}


def layers_marked(
    cfg: TypedConfig, features: Features, key: str, mark: int, *, period_marks: int
) -> Layers:
    """Megatron gives a pattern as a list of 0 and 1, or as N: `period_marks` at every Nth layer."""
    if isinstance(cfg.raw(key), list | tuple):
        pattern = features.per_layer(key, int) or []
        return tuple(layer for layer, entry in enumerate(pattern) if entry == mark)
    period = cfg.get(key, Size)
    return features.layers(lambda i: period and ((i + 1) % period == 0) == (mark == period_marks))


def pattern_of(a: Architecture, layers: Layers, mark: int) -> list[int]:
    return [mark if layer in layers else 1 - mark for layer in range(a.num_hidden_layers)]


def within_plain_length(a: Architecture) -> Architecture:
    """Megatron has neither chunks nor a temperature, so declare a length that needs neither."""
    limit = a.plain_attention_length
    if limit is None or limit >= a.max_position_embeddings:
        return a
    # Parallel runs divide the length, and 8,191 divides by nothing.
    return a.replace(max_position_embeddings=max(1, limit - limit % 128 or limit))


SHAPE = Table(
    Carry("num_layers", "num_hidden_layers", also=["encoder_num_layers"]),
    Carry("hidden_size"),
    Carry("ffn_hidden_size", "intermediate_size", default=lambda f: 4 * f["hidden_size"]),
    Carry("num_attention_heads"),
    Carry(
        "kv_channels", "head_dim", default=lambda f: f["hidden_size"] // f["num_attention_heads"]
    ),
    Derived(_read_biases, _write_biases),
    Carry(
        "normalization",
        "norm",
        default=lambda f: "layer",
        spelling=Spelling(str, {"RMSNorm": "rms", "LayerNorm": "layer"}),
    ),
    Carry("layernorm_epsilon", "norm_eps", also=["norm_epsilon"]),
    Carry("layernorm_zero_centered_gamma", "zero_centered_norms", also=["apply_layernorm_1p"]),
    Carry("rotary_base", "rope_theta", also=["rope_base", "rope_theta"]),
    Carry("rotary_percent", "partial_rotary_factor"),
)


class UnlessCarried(Switch):
    """A switch that leaves its key to any setting that has read it before."""

    def __init__(self, key: str, *harmless: object) -> None:
        super().__init__(key, *harmless)
        self.key = key

    def read(self, cfg: TypedConfig, features: Features) -> Values:
        is_unread = self.key not in cfg.corrections.known or self.key in cfg.unread()
        return super().read(cfg, features) if is_unread else {}


# It goes after every table that may carry one of these.
UNSUPPORTED = Table(
    UnlessCarried("mtp_use_repeated_layer", False),
    UnlessCarried("mtp_shared_weights", False),  # ms-swift's name for it
    UnlessCarried("hybrid_layer_pattern"),
    UnlessCarried("hybrid_override_pattern"),
    UnlessCarried("mtp_hybrid_override_pattern"),
    UnlessCarried("attention_output_gate", False),
    UnlessCarried("attn_logit_softcapping"),
    UnlessCarried("softmax_type", "vanilla"),
    UnlessCarried(VARIANT),
    UnlessCarried("linear_attention_freq"),
    UnlessCarried("linear_attention_type"),
    UnlessCarried("apply_residual_connection_post_layernorm", False),
    UnlessCarried("glu_linear_offset", 0),
    UnlessCarried("activation_func_clamp_value"),
    UnlessCarried("activation_func_tanh_clamp_scale"),
    UnlessCarried("activation_func_tanh_clamp_scale_linear"),
    UnlessCarried("heterogeneous_layers_config_encoded_json"),
    UnlessCarried("enable_gpt_oss", False),
    UnlessCarried("use_mup", False),
    UnlessCarried("enable_mhc_connections", False),
    UnlessCarried("wide_residual"),
    UnlessCarried("is_hybrid_model", False),
    UnlessCarried("heterogeneous_block_specs", False),
)
