"""Mistral Small 3 and Ministral 3, which have Pixtral's tower and one `model_type`."""

from dataclasses import replace

from weightferry.dialects.hf.families.ministral3 import MINISTRAL3
from weightferry.dialects.hf.families.mistral import MISTRAL
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.multimodal import around_language_model, with_tower
from weightferry.mapping.settings import Fixed


def _with_tower(text: Family) -> Family:
    return with_tower(
        text,
        Fixed(tower="pixtral"),
        model_type="mistral3",
        causal_class="Mistral3ForConditionalGeneration",
        prefix="language_model.",
        rules=around_language_model(text.rules),
        tower=("vision_tower.", "multi_modal_projector."),
        admits=lambda a: a.tower is not None,
    )


FAMILIES = [replace(_with_tower(MISTRAL), variants=[_with_tower(MINISTRAL3)])]
