"""The three multipliers of muP, as features. Other models use the same fields, as Gemma 2 does.

Up to 2.2 a config states the multiplier of the logits itself, and its optimizer section has the
ratio of widths. From 2.3 on it states the base model's sizes, and both follow from those.
"""

import math

from weightferry.dialects.cerebras import fields
from weightferry.dialects.cerebras.releases import Release
from weightferry.mapping.settings import Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Positive

# Not a field of the model: `optimizer.adjust_learning_rate.decoder_kernel`, one over the ratio.
LEARNING_RATE_SCALE = "decoder_kernel"

_BASE, _BASE_FILTER = "mup_base_hidden_size", "mup_base_filter_size"
_SCALED, _UNSCALED = "scaled_dot_product", "dot_product"


def read(cfg: TypedConfig, features: Features) -> Values:
    head_dim, logit_scale = features["head_dim"], _number(cfg, "output_logits_scale")
    if base := cfg.get(_BASE, Positive):
        ratio = features["hidden_size"] / base
        logit_scale = _number(cfg, "output_logits_alpha") / ratio ** _logit_power(cfg)
    attention = _number(cfg, "attention_logits_alpha") / head_dim ** _attention_power(cfg)
    if features["post_norms"] and 1e-3 < attention < 1:  # Gemma 2 has a whole number under a root
        attention = _as_meant(attention, round(attention**-2) ** -0.5)
    embedding = cfg.get("embeddings_scale", Positive, 1.0)
    return {
        "embedding_scale": _as_meant(embedding, features["hidden_size"] ** 0.5),
        "logit_scale": logit_scale,
        "attention_scale": None if math.isclose(attention, head_dim**-0.5) else attention,
    }


def write(a: Architecture, release: Release, source: TypedConfig) -> Values:
    """In the form that a Cerebras source's own config has, as far as the release allows."""
    scale = a.multiplier("attention_scale")
    exact = [power for power in (0.5, 1, 0) if math.isclose(scale * a.head_dim**power, 1)]
    power = exact[0] if exact and _BASE not in source else _attention_power(source)
    values: Values = {"attention_type": _SCALED if power else _UNSCALED}
    multipliers = {
        "embeddings_scale": a.embedding_scale,
        "attention_logits_alpha": _tidy(scale * a.head_dim**power),
        "output_logits_scale": a.logit_scale,
    }
    values |= {name: value for name, value in multipliers.items() if not math.isclose(value, 1)}

    ratio = width_ratio(a, source)
    if ratio or power == 1:
        values["scale_qk_dot_by_d"] = power == 1
    if ratio and fields.accepts(release, _BASE):
        values.pop("output_logits_scale", None)
        values |= {
            _BASE: source.get(_BASE, Positive, _tidy(a.hidden_size / ratio)),
            _BASE_FILTER: source.get(_BASE_FILTER, Positive, _tidy(a.intermediate_size / ratio)),
            "scale_output_logits_by_d": _logit_power(source) == 1,
            "output_logits_alpha": _tidy(a.logit_scale * ratio ** _logit_power(source)),
        }
    elif ratio:
        values |= {"output_logits_scale": a.logit_scale, "embeddings_scale": a.embedding_scale}
    return values


def width_ratio(a: Architecture, source: TypedConfig) -> float | None:
    """How much wider the model is than its base model, if it is a muP model that tells."""
    if base := source.get(_BASE, Positive):
        return float(a.hidden_size / base)
    if "output_logits_scale" in source and (scale := source.get(LEARNING_RATE_SCALE, Positive)):
        return float(1 / scale)
    return None


def initializers(a: Architecture, release: Release, source: TypedConfig, given: Values) -> Values:
    """From 2.3 on, muP shrinks them by itself. Earlier params state them already shrunk."""
    direction = fields.accepts(release, _BASE) - (_BASE in source)
    if not (direction and (ratio := width_ratio(a, source))):
        return {}
    variances = {"initializer": ratio, "output_layer_initializer": 2 * a.num_hidden_layers * ratio}
    return {
        name: {
            key: _tidy(value * variance ** (direction / 2))
            if key in ("std", "a", "b") and isinstance(value, int | float)
            else value
            for key, value in given[name].items()
        }
        for name, variance in variances.items()
        if isinstance(given.get(name), dict)
    }


def _as_meant(typed: float, root: float) -> float:
    """Params have a square root typed to a few digits, as 59.8665181 for that of 3584."""
    return root if math.isclose(typed, root, rel_tol=1e-6) else typed


def _number(cfg: TypedConfig, key: str) -> float:
    return cfg.get(key, float) or 1.0


def _attention_power(cfg: TypedConfig) -> float:
    """Attention divides its logits by this power of the head size."""
    kind = cfg.get("attention_type", str, _SCALED).lower()
    if kind not in (_SCALED, _UNSCALED):
        cfg.object_to("attention_type", kind)
    if kind == _UNSCALED:
        return 0
    return 1 if cfg.get("scale_qk_dot_by_d", bool, _BASE in cfg) else 0.5


def _logit_power(cfg: TypedConfig) -> float:
    key = "scale_output_logits_by_d"
    return 1 if cfg.get(key, bool, not cfg.has_key(key)) else 0.5


def _tidy(number: float) -> float:
    """Without the noise of dividing and multiplying again, so that 1.3 stays 1.3."""
    return float(f"{number:.15g}")
