"""Qwen2.5-VL, and Qwen3-VL with experts and without."""

from weightferry.dialects.common.tower_settings import VISION
from weightferry.dialects.megatron.bridge import deepstack_tower, towers
from weightferry.dialects.megatron.bridge.provider import OpaqueNames, Provider
from weightferry.mapping.settings import Fixed, Values
from weightferry.model import Architecture, Model

_MODULE = "megatron.bridge.models.qwen_vl."
_TOWER = "qwen2_5_vl_vision"


def _more_config(model: Model) -> Values:
    values = towers.settings_of(model)
    tower = towers.transformers_config("qwen2_5_vl", "Qwen2_5_VLVisionConfig", values[VISION])
    ids = towers.token_ids(model.hf_config, "bos_token_id", "eos_token_id")
    return values | ids | {VISION: tower}


QWEN2_5_VL = Provider(
    classes=[_MODULE + "qwen25_vl_provider.Qwen25VLModelProvider"],
    chosen_for=lambda a: a.tower == _TOWER,
    family=lambda a: "qwen2_5_vl",
    settings=[Fixed(tower=_TOWER), towers.multimodal_rope(interleaved=False)],
    lacks_scalings=towers.NOT_FOR_MULTIMODAL_ROPE,
    more_config=_more_config,
    hf_config=towers.read_settings,
    tower=("visual.",),
    opaque=OpaqueNames(),
)


def _is_qwen3(a: Architecture) -> bool:
    """Qwen3.5 has the same tower, and gates its attention."""
    return a.deepstack_vision is not None and not a.attention_output_gate


QWEN3_VL = deepstack_tower.with_tower(
    Provider(
        classes=[_MODULE + "qwen3_vl_provider.Qwen3VLModelProvider"],
        chosen_for=lambda a: _is_qwen3(a) and not a.num_experts,
    ),
    "qwen3_vl",
    "Qwen3VLVisionConfig",
)

QWEN3_VL_MOE = deepstack_tower.with_tower(
    Provider(
        classes=[_MODULE + "qwen3_vl_provider.Qwen3VLMoEModelProvider"],
        chosen_for=lambda a: _is_qwen3(a) and a.num_experts > 0,
        settings=[Fixed(dense_layers=())],  # it builds every layer with experts
        # Unlike every other class, this one would train only the mergers.
        more_config=lambda model: {"freeze_language_model": False, "freeze_vision_model": False},
    ),
    "qwen3_vl_moe",
    "Qwen3VLMoeVisionConfig",
)

PROVIDERS = [QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE]
