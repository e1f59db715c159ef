"""A module here declares one family or a few close ones, as `FAMILIES`, and is found by itself."""

from functools import cache

from weightferry.dialects.hf.family import Family
from weightferry.plugins import declared

# The families that a model is exported as when nothing names one. Of those that fit it equally
# well, the first is taken. Any other family is written only if the source, --base or --model names
# it, so that adding a family never changes how another model is exported.
EXPORTED = (
    *("llama", "deepseek_v3", "glm4_moe", "gemma", "gemma2", "gpt2", "llama4_text", "llama4"),
    *("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"),
    *("gpt_oss", "deepseek_v32", "glm_moe_dsa", "smollm3", "qwen4_exp_text"),
)


@cache
def by_model_type() -> dict[str, Family]:
    families = {family.model_type: family for family in declared(__name__, "FAMILIES")}
    return dict(sorted(families.items()))
