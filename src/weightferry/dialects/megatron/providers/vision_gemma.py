"""Gemma 3 and 4 with their towers."""

from dataclasses import replace

from weightferry.dialects.common.tower_settings import AUDIO, VISION
from weightferry.dialects.megatron.bridge import towers
from weightferry.dialects.megatron.bridge.provider import OpaqueNames, Provider
from weightferry.dialects.megatron.providers.gemma3 import GEMMA3_TEXT
from weightferry.dialects.megatron.providers.gemma4 import GEMMA4_DENSE, GEMMA4_EXPERTS
from weightferry.dialects.megatron.settings.model_config import named
from weightferry.findings import Findings
from weightferry.mapping.settings import Derived, Features, Fixed, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.features import Size

_PACKAGE = "megatron.bridge.models.gemma_vl"
_SIGLIP, _GEMMA4 = "siglip_vision_model", "gemma4_vision"
_PROJECTOR = "vision_projector_config"
_PROJECTION = "multi_modal_projector.proj.weight"
_GEMMA3_IDS = {
    "image_token_id": "image_token_index",
    "vision_start_token_id": "boi_token_index",
    "vision_end_token_id": "eoi_token_index",
}


def _gemma3_config(model: Model) -> Values:
    """Bridge's own import leaves the projector with the sizes of the releases."""
    values = towers.settings_of(model)
    tower, tokens = values[VISION], values["mm_tokens_per_image"]
    ids = towers.token_ids(model.hf_config | values, *_GEMMA3_IDS.values())
    projector = {
        "_target_": f"{_PACKAGE}.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
        "input_size": tower["hidden_size"],
        "hidden_size": model.architecture.hidden_size,
        "image_size": tower["image_size"],
        "patch_dim": tower["patch_size"],
        "tokens_per_image": tokens,
        "layernorm_epsilon": tower["layer_norm_eps"],
        "params_dtype": named(f"torch.{model.dtype}"),
    }
    return {
        **GEMMA3_TEXT.more_config(model),
        **{key: ids[name] for key, name in _GEMMA3_IDS.items() if name in ids},
        VISION: towers.transformers_config("siglip", "SiglipVisionConfig", tower),
        _PROJECTOR: projector,
        "mm_tokens_per_image": tokens,
    }


def _gemma3_hf_config(cfg: TypedConfig, a: Architecture) -> Values:
    values = towers.read_settings(cfg, a)
    projector = TypedConfig(cfg.get(_PROJECTOR, Values, {}), f"{_PROJECTOR} of {cfg.where}")
    if projector.get("layernorm_epsilon", float, 1e-6) != values[VISION]["layer_norm_eps"]:
        cfg.object_to(_PROJECTOR, {"layernorm_epsilon": projector.raw("layernorm_epsilon")})
    ids = towers.read_ids(cfg, *_GEMMA3_IDS)
    return {
        **values,
        **{_GEMMA3_IDS[key]: number for key, number in ids.items()},
        "mm_tokens_per_image": projector.get("tokens_per_image", Size, 256),
    }


def _object_to_large_images(model: Model, findings: Findings) -> None:
    tokens = towers.settings_of(model)["mm_tokens_per_image"]
    if (window := model.architecture.sliding_window) and window < tokens:
        findings.object_to(
            "sliding_window",
            f"An image has {tokens:,} tokens, which is more than the window of {window:,}. Each "
            "then sees all the later ones in transformers, but only those within a window in "
            "Megatron-Bridge. For the language model alone, pass --text-only.",
        )


GEMMA3 = replace(
    GEMMA3_TEXT,
    classes=[f"{_PACKAGE}.gemma3_vl_provider.Gemma3VLModelProvider"],
    chosen_for=lambda a: a.tower == _SIGLIP,
    family=lambda a: "gemma3",
    settings=[*GEMMA3_TEXT.settings, Fixed(tower=_SIGLIP)],
    more_config=_gemma3_config,
    hf_config=_gemma3_hf_config,
    objections=_object_to_large_images,
    tower=("vision_tower.", "multi_modal_projector."),
    opaque=OpaqueNames(
        to_bridge=[
            (r"^vision_tower\.vision_model\.", "vision_tower."),
            (r"\.mm_soft_emb_norm\.", ".mm_soft_embed_norm."),
            (r"\.mm_input_projection_weight$", ".proj.weight"),
        ],
        to_hf=[
            (r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model."),
            (r"\.mm_soft_embed_norm\.", ".mm_soft_emb_norm."),
            (r"^(multi_modal_projector)\.proj\.weight$", r"\1.mm_input_projection_weight"),
        ],
        transposed=[_PROJECTION],
        divided=[_PROJECTION],
    ),
)

_TEXT, _BIDIRECTIONAL = "text_config", "use_bidirectional_attention"
_GEMMA4_IDS = "video_token_id", "bos_token_id", "eos_token_id"


def _read_bidirectional(cfg: TypedConfig, features: Features) -> Values:
    """The class lets the tokens of one image see each other, and knows no other value."""
    stated = cfg.get(_TEXT, Values, {}).get(_BIDIRECTIONAL)
    return {_BIDIRECTIONAL: "vision" if stated == "vision" else None}


def _text_config(a: Architecture) -> Values:
    """The class takes only these from transformers' config of the language model."""
    return {"hidden_size": a.hidden_size, _BIDIRECTIONAL: a.use_bidirectional_attention}


def _gemma4_config(model: Model) -> Values:
    values = towers.settings_of(model) | towers.token_ids(model.hf_config, *_GEMMA4_IDS)
    # The tokens of an image look up their embeddings for each layer under the padding's id.
    padding = {"pad_token_id": 0} | towers.token_ids(model.hf_config, "pad_token_id")
    values[_TEXT] = _text_config(model.architecture) | padding
    for key, kind in ((VISION, "Vision"), (AUDIO, "Audio"), (_TEXT, "Text")):
        if key in values:
            values[key] = towers.transformers_config("gemma4", f"Gemma4{kind}Config", values[key])
    return values


def _gemma4_hf_config(cfg: TypedConfig, a: Architecture) -> Values:
    text = towers.token_ids(cfg.get(_TEXT, Values, {}), "pad_token_id")
    return towers.read_settings(cfg, a) | towers.read_ids(cfg, "video_token_id") | text


def _gemma4(text: Provider, written_class: str, other_class: str) -> Provider:
    return replace(
        text,
        classes=[f"{_PACKAGE}.gemma4_vl_provider.{written_class}", other_class],
        chosen_for=lambda a: a.tower == _GEMMA4 and text.chosen_for(a),
        family=lambda a: "gemma4",
        settings=[
            *text.settings,
            Fixed(tower=_GEMMA4),
            Derived(_read_bidirectional, lambda a: {_TEXT: _text_config(a)}),
        ],
        more_config=lambda model: text.more_config(model) | _gemma4_config(model),
        hf_config=lambda cfg, a: text.hf_config(cfg, a) | _gemma4_hf_config(cfg, a),
        tower=("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."),
        opaque=towers.UNDER_MODEL,
    )


PROVIDERS = [
    GEMMA3,
    _gemma4(GEMMA4_DENSE, "Gemma4DenseVLProvider", "Gemma4DenseVLModelConfig"),
    _gemma4(GEMMA4_EXPERTS, "Gemma4VLModelProvider", "Gemma4VLModelConfig"),
]
