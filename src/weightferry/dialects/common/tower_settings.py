"""The settings of the towers that transformers builds, on its own and inside Megatron-Bridge.

No feature states these. They travel in `Model.hf_config`, under transformers' keys. A config may
leave any of them out, so each is listed here with the value that transformers then assumes.
"""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

VISION, AUDIO = "vision_config", "audio_config"

# Bridge would evaluate `${...}` in a text, so only plain names are taken.
_Word = Annotated[str, Meta(pattern=r"\A\w*\Z")]
_TYPES: dict[type, Any] = {str: _Word, list: list[int]}


class TowerSettings(NamedTuple):
    """The keys that decide what one kind of tower computes, each with its default."""

    parts: Mapping[str, Values]  # by the key of each inner config
    outer: Values  # those beside the inner configs


def _qwen_ids(image: int, start: int) -> Values:
    return {
        "image_token_id": image,
        "video_token_id": image + 1,
        "vision_start_token_id": start,
        "vision_end_token_id": start + 1,
    }


QWEN_IDS, QWEN3_5_IDS = _qwen_ids(151655, 151652), _qwen_ids(248056, 248053)

_PATCHES = {"in_channels": 3, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
_PIXTRAL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
    "rope_theta": 10000.0,
}
_PIXTRAL_PROJECTOR = {
    "image_token_index": 10,
    "projector_hidden_act": "gelu",
    "vision_feature_layer": -1,
    "multimodal_projector_bias": False,
    "spatial_merge_size": 2,
}
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "vision_use_head": True,
}
_QWEN2_5 = _PATCHES | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "hidden_act": "silu",
    "tokens_per_second": 4,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "rope_theta": 10000.0,
}
_GLM = _PATCHES | {
    "depth": 24,
    "hidden_size": 1536,
    "intermediate_size": 13696,
    "num_heads": 12,
    "out_hidden_size": 4096,
    "hidden_act": "silu",
    "attention_bias": False,
    "image_size": 336,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_GLM5 = _GLM | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 1536,
    "attention_bias": True,
    "projection_intermediate_size": 10240,
    "swiglu_limit": 10.0,
}
_GLM5_IDS = {
    "image_token_id": 154854,
    "video_token_id": 154855,
    "image_start_token_id": 154830,
    "image_end_token_id": 154831,
    "video_start_token_id": 154832,
    "video_end_token_id": 154833,
}
_GEMMA4 = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
    "rope_theta": 100.0,
}
_GEMMA4_AUDIO = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "hidden_act": "silu",
    "subsampling_conv_channels": [128, 32],
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "attention_invalid_logits_value": -1e9,
    "use_clipped_linears": True,
    "rms_norm_eps": 1e-6,
    "gradient_clipping": 1e10,
    "output_proj_dims": 1536,
}

# By the feature `tower`.
OPAQUE = {
    "pixtral": TowerSettings({VISION: _PIXTRAL}, _PIXTRAL_PROJECTOR),
    "qwen2_5_vl_vision": TowerSettings({VISION: _QWEN2_5}, QWEN_IDS),
    "glm4v_moe_vision": TowerSettings({VISION: _GLM}, {"image_token_id": 151363}),
    "glm5_next_vision": TowerSettings({VISION: _GLM5}, _GLM5_IDS),
    "siglip_vision_model": TowerSettings(
        {VISION: _SIGLIP}, {"image_token_index": 262144, "mm_tokens_per_image": 256}
    ),
    "gemma4_vision": TowerSettings(
        {VISION: _GEMMA4, AUDIO: _GEMMA4_AUDIO},
        {"image_token_id": 258880, "audio_token_id": 258881},
    ),
}
# These mark where an image or a sound begins and ends. Only processors read them.
MARKERS = (
    *("vision_token_id", "image_start_token_id", "image_end_token_id", "video_start_token_id"),
    *("video_end_token_id", "boi_token_id", "eoi_token_id", "boa_token_id", "eoa_token_id"),
    *("boi_token_index", "eoi_token_index", "eoa_token_index"),
)
KEYS = (VISION, AUDIO, *dict.fromkeys(k for kind in OPAQUE.values() for k in kind.outer), *MARKERS)


def of_kind(a: Architecture) -> TowerSettings:
    if a.deepstack_vision:  # the block has the rest
        is_hybrid = bool(a.attention_output_gate)
        return TowerSettings({}, QWEN3_5_IDS if is_hybrid else QWEN_IDS)
    return OPAQUE.get(a.tower, TowerSettings({}, {}))


def complete(a: Architecture, cfg: TypedConfig) -> Values:
    """Every setting of the model's towers: as `cfg` states it, or else its default."""
    kind = of_kind(a)
    values = _with_defaults(cfg, kind.outer)
    for key, defaults in kind.parts.items():
        if (stated := cfg.get(key, Values)) is not None:
            inner = TypedConfig(with_rope_theta(stated), f"{key} of {cfg.where}")
            values[key] = _with_defaults(inner, defaults)
    return values


def with_rope_theta(tower: Values) -> Values:
    """transformers 5 saves the base inside `rope_parameters`, and 4 beside it."""
    rope = tower.get("rope_parameters")
    inside = rope.get("rope_theta") if isinstance(rope, dict) else None
    return tower if inside is None else tower | {"rope_theta": inside}


def _with_defaults(cfg: TypedConfig, defaults: Values) -> Values:
    def kind(key: str) -> Any:
        if key == "vision_feature_layer":
            return int | list[int]
        return _TYPES.get(type(defaults[key]), type(defaults[key]))

    return {key: cfg.get(key, kind(key), default) for key, default in defaults.items()}
