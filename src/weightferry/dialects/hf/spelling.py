"""The shapes that one config comes in: flat or nested, as transformers 4 or 5 saves it."""

from weightferry.containers.documents import Document
from weightferry.dialects.common import tower_settings

PRIVATE = "_weightferry_"  # starts the keys of `Model.hf_config` that are never written to a config

DTYPE_KEYS = ("torch_dtype", "dtype")

OUTER = PRIVATE + "outer"  # the rest of a nested config
_INNER_DTYPE = PRIVATE + "inner_dtype"  # whether its text_config states the dtype too
NEW_TOKENIZER = PRIVATE + "new_tokenizer"  # whether it is not the one that the config came with
TEXT_TYPE = PRIVATE + "text_type"  # the `model_type` in it, unless the outer one implies that
# Of a multimodal config, these stand beside `text_config`, not in it.
_OUTER_KEYS = (
    "model_type",
    "architectures",
    "quantization_config",
    *DTYPE_KEYS,
    *tower_settings.KEYS,
)


def flat(config: Document) -> Document:
    if not isinstance(text := config.get("text_config"), dict):
        return config
    lifted = {key: config[key] for key in _OUTER_KEYS if key in config}
    rest = {key: value for key, value in config.items() if key not in (*lifted, "text_config")}
    if text.get("model_type") not in (None, f"{config.get('model_type')}_text"):
        lifted[TEXT_TYPE] = text["model_type"]
    return text | lifted | {OUTER: rest, _INNER_DTYPE: any(map(text.get, DTYPE_KEYS))}


def without_private_keys(config: Document) -> Document:
    return {key: value for key, value in config.items() if not key.startswith(PRIVATE)}


def nested(config: Document, text_type: str) -> Document:
    """The inverse of `flat`."""
    text = without_private_keys(config)
    outer = dict(config.get(OUTER) or {})
    outer |= {key: text.pop(key) for key in _OUTER_KEYS if key in text}
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    if config.get(_INNER_DTYPE):
        text["torch_dtype"] = outer["torch_dtype"]
    return outer | {"text_config": text | {"model_type": text_type}}


def older(config: Document) -> Document:
    """With `rope_parameters` as `rope_theta` and `rope_scaling`, which both generations read."""
    config = dict(config)
    if isinstance(vision := config.get("vision_config"), dict):
        config["vision_config"] = older(vision)
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values()):
        return config  # one for each kind of layer, which has no older form
    if isinstance(config.pop("rope_parameters", None), dict):
        rope = dict(rope or {})
        config |= {k: rope.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        # A tower's "axial" is the only kind that its class has.
        is_plain = rope.get("rope_type", rope.get("type", "default")) in ("default", "axial")
        if not is_plain or rope.keys() & {"mrope_section", "llama_4_scaling_beta"}:
            config["rope_scaling"] = rope
    return config
