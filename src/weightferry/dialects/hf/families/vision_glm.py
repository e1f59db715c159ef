"""GLM-4.5V and 4.6V, which are GLM-4.5-Air with a vision tower."""

from weightferry.dialects.hf.families.deepseek import GLM4_MOE
from weightferry.dialects.hf.multimodal import EITHER_TIE, with_tower
from weightferry.dialects.hf.rope import multimodal_rope, rope
from weightferry.mapping.settings import Fixed

GLM4V_MOE = with_tower(
    GLM4_MOE,
    multimodal_rope(rope(default_fraction=0.5), (8, 12, 12), interleaved=False),
    EITHER_TIE,
    Fixed(tower="glm4v_moe_vision", qk_norm=False),
    model_type="glm4v_moe",
    text_type="glm4v_moe_text",
    causal_class="Glm4vMoeForConditionalGeneration",
    defaults={**GLM4_MOE.defaults, "max_position_embeddings": 65536, "attention_bias": True},
    tower=("visual.",),
    released_name=lambda name: f"model.{name}",
    admits=lambda a: a.tower is not None,
)

FAMILIES = [GLM4V_MOE]
