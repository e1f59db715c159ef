"""Which release of Qwen a run of delta nets began from. They differ only in Hugging Face names."""

import re
from dataclasses import replace

from weightferry.dialects.megatron.settings.model_config import imported_from
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model

# The Hugging Face family reads this key of `Model.hf_config`.
FUSED_PREDICTION = "_weightferry_fused_prediction_experts"


def with_release(model: Model, cfg: TypedConfig) -> Model:
    a = model.architecture
    if not a.linear_attention_layers or not a.num_experts:
        return model
    base = _name_of_base(cfg)
    if re.search(r"qwen-?3[._]6", base):
        model = replace(model, hf_config=model.hf_config | {FUSED_PREDICTION: True})
    if model.family:
        return model
    # Qwen3.5 states no dense width beside its experts, so its runs have Megatron's default.
    is_3_5 = "next" not in base and (
        re.search(r"qwen-?3[._][56]", base) or a.intermediate_size == 4 * a.hidden_size
    )
    return replace(model, family="qwen3_5_moe_text" if is_3_5 else "qwen3_next")


def _name_of_base(cfg: TypedConfig) -> str:
    names = imported_from(cfg), cfg.raw("hf_checkpoint"), cfg.raw("spec")
    return " ".join(str(name)[-500:] for name in names if name).lower()
