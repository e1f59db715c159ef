"""The shapes that one config comes in: flat or nested, as transformers 4 or 5 saves it."""

from weightferry.containers.documents import Document
from weightferry.formats.tokenizer import IMAGE_TOKENS

PRIVATE = "_weightferry_"  # starts the keys of `Model.hf_config` that are never written to a config

_OUTER = PRIVATE + "outer"
# Of a multimodal config, these stand beside `text_config`, not in it.
_OUTER_KEYS = ("model_type", "architectures", "vision_config", "quantization_config", *IMAGE_TOKENS)


def flat(config: Document) -> Document:
    if not isinstance(text := config.get("text_config"), dict):
        return config
    lifted = {key: config[key] for key in _OUTER_KEYS if key in config}
    rest = {key: value for key, value in config.items() if key not in (*lifted, "text_config")}
    return text | lifted | {_OUTER: rest}


def nested(config: Document, text_type: str | None) -> Document:
    """The inverse of `flat`, for a family with a `text_type`."""
    text = {key: value for key, value in config.items() if not key.startswith(PRIVATE)}
    if text_type is None:
        return {key: value for key, value in text.items() if key not in IMAGE_TOKENS}
    outer = dict(config.get(_OUTER) or {}) | {
        key: text.pop(key) for key in _OUTER_KEYS if key in text
    }
    outer |= {"torch_dtype": text["torch_dtype"]} | (
        {"dtype": text["torch_dtype"]} if "dtype" in outer else {}
    )
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    return outer | {"text_config": text | {"model_type": text_type}}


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
