"""Gemma 3 and 4 with their towers. Gemma 4 may have one for sound too."""

import re

from weightferry.dialects.hf.families.gemma3 import GEMMA3_TEXT
from weightferry.dialects.hf.families.gemma4 import GEMMA4_TEXT
from weightferry.dialects.hf.multimodal import around_language_model, with_tower
from weightferry.mapping.settings import Fixed

GEMMA3 = with_tower(
    GEMMA3_TEXT,
    # Unlike the class of the language model alone, this one never caps its logits.
    Fixed(tower="siglip_vision_model", final_logit_softcapping=None),
    model_type="gemma3",
    causal_class="Gemma3ForConditionalGeneration",
    prefix="language_model.",
    rules=around_language_model(GEMMA3_TEXT.rules),
    tower=("vision_tower.", "multi_modal_projector."),
    # transformers 5 holds the tower without this level.
    released_name=lambda name: re.sub(
        r"^vision_tower\.(?!vision_model\.)", r"\g<0>vision_model.", name
    ),
    admits=lambda a: a.tower is not None,
)

GEMMA4 = with_tower(
    GEMMA4_TEXT,
    Fixed(tower="gemma4_vision"),
    model_type="gemma4",
    causal_class="Gemma4ForConditionalGeneration",
    tower=("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."),
    released_name=lambda name: f"model.{name}",
    admits=lambda a: a.tower is not None,
)

FAMILIES = [GEMMA3, GEMMA4]
