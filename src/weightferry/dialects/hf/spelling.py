"""The shapes that one config comes in: flat or nested, as transformers 4 or 5 saves it."""

from weightferry.containers.documents import Document
from weightferry.side_files.tokenizer import IMAGE_TOKENS

PRIVATE = "_weightferry_"  # starts the keys of `Model.hf_config` that are never written to a config

DTYPE_KEYS = ("torch_dtype", "dtype")

OUTER = PRIVATE + "outer"  # the rest of a nested config
_INNER_DTYPE = PRIVATE + "inner_dtype"  # whether its text_config states the dtype too
# Of a multimodal config, these stand beside `text_config`, not in it.
_TOWER_KEYS = ("vision_config", *IMAGE_TOKENS)
_OUTER_KEYS = ("model_type", "architectures", "quantization_config", *DTYPE_KEYS, *_TOWER_KEYS)


def flat(config: Document) -> Document:
    if not isinstance(text := config.get("text_config"), dict):
        return config
    lifted = {key: config[key] for key in _OUTER_KEYS if key in config}
    rest = {key: value for key, value in config.items() if key not in (*lifted, "text_config")}
    return text | lifted | {OUTER: rest, _INNER_DTYPE: any(map(text.get, DTYPE_KEYS))}


def nested(config: Document, text_type: str | None) -> Document:
    """The inverse of `flat`, for a family with a `text_type`."""
    text = {key: value for key, value in config.items() if not key.startswith(PRIVATE)}
    if text_type is None:
        return text
    outer = dict(config.get(OUTER) or {})
    outer |= {key: text.pop(key) for key in _OUTER_KEYS if key in text}
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    if config.get(_INNER_DTYPE):
        text["torch_dtype"] = outer["torch_dtype"]
    return outer | {"text_config": text | {"model_type": text_type}}


def tower_settings(config: Document) -> Document:
    """What a flat config says outside its language model."""
    settings = dict(config.get(OUTER) or {}) | {k: config[k] for k in _TOWER_KEYS if k in config}
    settings.pop("tie_word_embeddings", None)
    return older(settings)


def older(config: Document) -> Document:
    """With `rope_parameters` as `rope_theta` and `rope_scaling`, which both generations read."""
    config = dict(config)
    if isinstance(vision := config.get("vision_config"), dict):
        config["vision_config"] = older(vision)
    if isinstance(rope := config.pop("rope_parameters", None), dict):
        rope = dict(rope)
        config |= {k: rope.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            config["rope_scaling"] = rope
    return config
