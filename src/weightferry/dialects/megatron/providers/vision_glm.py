"""GLM-4.5V and 4.6V."""

from weightferry.dialects.common.tower_settings import VISION
from weightferry.dialects.megatron.bridge import towers
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Fixed, Values
from weightferry.model import Model

_TOWER = "glm4v_moe_vision"
_IDS = (
    *("image_start_token_id", "image_end_token_id"),
    *("video_start_token_id", "video_end_token_id", "video_token_id"),
)


def _more_config(model: Model) -> Values:
    values = towers.settings_of(model) | towers.token_ids(model.hf_config, *_IDS, "eos_token_id")
    tower = towers.transformers_config("glm4v_moe", "Glm4vMoeVisionConfig", values[VISION])
    return values | {VISION: tower}


GLM4V_MOE = Provider(
    classes=["megatron.bridge.models.glm_vl.glm_45v_provider.GLM45VModelProvider"],
    chosen_for=lambda a: a.tower == _TOWER,
    family=lambda a: "glm4v_moe",
    settings=[Fixed(tower=_TOWER), towers.multimodal_rope(interleaved=False)],
    lacks_scalings=towers.NOT_FOR_MULTIMODAL_ROPE,
    more_config=_more_config,
    hf_config=lambda cfg, a: towers.read_settings(cfg, a) | towers.read_ids(cfg, *_IDS),
    tower=("visual.",),
    opaque=towers.UNDER_MODEL,
)

PROVIDERS = [GLM4V_MOE]
