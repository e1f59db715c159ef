"""Qwen3.5 and 3.6 as they are released, with a vision tower."""

from weightferry.dialects.hf import deepstack_tower
from weightferry.dialects.hf.families.qwen3_5 import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.multimodal import beside_language_model, with_tower


def with_its_tower(text: Family) -> Family:
    model_type = text.model_type.removesuffix("_text")
    return with_tower(
        text,
        deepstack_tower.settings(model_type, deepstack=False),
        model_type=model_type,
        causal_class=f"{text.class_stem}ForConditionalGeneration",
        rules=[*beside_language_model(text.rules), *deepstack_tower.RULES],
        admits=lambda a: a.deepstack_vision is not None,
    )


FAMILIES = [with_its_tower(QWEN3_5_TEXT), with_its_tower(QWEN3_5_MOE_TEXT)]
