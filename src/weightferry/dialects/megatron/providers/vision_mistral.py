"""Mistral Small 3 and Ministral 3, which have Pixtral's tower."""

from weightferry.dialects.common.tower_settings import VISION
from weightferry.dialects.megatron.bridge import towers
from weightferry.dialects.megatron.bridge.provider import OpaqueNames, Provider
from weightferry.dialects.megatron.settings.model_config import name_of, named
from weightferry.mapping.settings import Derived, Features, Fixed, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model

_MODULE = "megatron.bridge.models.ministral3.ministral3_provider"
_CONFIG, _SPEC, _LAYERS = "hf_config", "transformer_layer_spec", "ministral_layer_spec"
_BETA, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"


def _read_query_scaling(cfg: TypedConfig, features: Features) -> Values:
    """Only Ministral's own layers scale the queries. They go by transformers' config."""
    if name_of(cfg.raw(_SPEC) or _LAYERS) != _LAYERS:
        return {}
    text = cfg.typed(_CONFIG, cfg.get(_CONFIG, Values, {}).get("text_config") or {}, Values)
    rope = cfg.typed(_CONFIG, text.get("rope_parameters") or {}, Values)
    return {_BETA: rope.get(_BETA), "llama_4_scaling_length": rope.get(_LENGTH)}


def _write_query_scaling(a: Architecture) -> Values:
    text: Values = {
        "model_type": "mistral",
        "hidden_size": a.hidden_size,
        "rms_norm_eps": a.norm_eps,
    }
    layers = "megatron.bridge.models.gpt_provider.default_layer_spec"
    if a.llama_4_scaling_beta is not None:
        rope = {_BETA: a.llama_4_scaling_beta, _LENGTH: a.llama_4_scaling_length}
        text |= {"model_type": "ministral3", "rope_parameters": rope | {"rope_type": "default"}}
        layers = f"{_MODULE}.{_LAYERS}"
    return {_SPEC: named(layers), _CONFIG: {"text_config": text}}


def _more_config(model: Model) -> Values:
    """The projector takes its width and its epsilon from `text_config`."""
    values = towers.settings_of(model) | _write_query_scaling(model.architecture)[_CONFIG]
    values[VISION] |= {"model_type": "pixtral"}
    return {
        _CONFIG: towers.transformers_config("mistral3", "Mistral3Config", values),
        "image_token_id": values["image_token_index"],
    }


def _hf_config(cfg: TypedConfig, a: Architecture) -> Values:
    inner = TypedConfig(cfg.get(_CONFIG, Values, {}), f"{_CONFIG} of {cfg.where}")
    return towers.read_settings(inner, a) | {
        "image_token_index": cfg.get("image_token_id", int, 10)
    }


MISTRAL3 = Provider(
    classes=[f"{_MODULE}.Ministral3ModelProvider"],
    chosen_for=lambda a: a.tower == "pixtral",
    family=lambda a: "mistral3",
    settings=[Fixed(tower="pixtral"), Derived(_read_query_scaling, _write_query_scaling)],
    layer_specs=[_LAYERS],
    more_config=_more_config,
    hf_config=_hf_config,
    tower=("vision_tower.", "multi_modal_projector."),
    opaque=OpaqueNames(),
)

PROVIDERS = [MISTRAL3]
