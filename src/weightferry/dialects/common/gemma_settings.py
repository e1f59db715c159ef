"""Settings of Gemma that transformers, Megatron-Bridge and NeMo all state alike."""

from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Positive

SCALAR = "query_pre_attn_scalar"

SCALED_EMBEDDING = Derived(lambda _, features: {"embedding_scale": features["hidden_size"] ** 0.5})


def read_attention_scale(cfg: TypedConfig, features: Features, default: float) -> Values:
    scalar = cfg.get(SCALAR, Positive, default)
    return {"attention_scale": None if scalar == features["head_dim"] else scalar**-0.5}


def read_gemma2_attention(cfg: TypedConfig, features: Features) -> Values:
    """NeMo's class for Gemma 2, like Bridge 0.6's, has no list of layers."""
    full = features.layers(lambda layer: features["sliding_window"] and layer % 2)
    return read_attention_scale(cfg, features, 224) | {"full_attention_layers": full}


def read_shared_layers(cfg: TypedConfig, features: Features) -> Values:
    """Gemma 4's last layers take their keys and values from earlier ones."""
    first = features["num_hidden_layers"] - cfg.get("num_kv_shared_layers", Count, 0)
    shared = features.layers(lambda layer: layer >= first)
    doubled = shared if cfg.get("use_double_wide_mlp", bool) else ()
    return {"kv_shared_layers": shared, "double_wide_mlp_layers": doubled}


def write_shared_layers(a: Architecture) -> Values:
    return {
        "num_kv_shared_layers": len(a.kv_shared_layers),
        "use_double_wide_mlp": bool(a.double_wide_mlp_layers),
    }
