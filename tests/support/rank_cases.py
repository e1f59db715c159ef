"""The models and layouts at which the frameworks judge rank files, beyond the plain recipes."""

from typing import NamedTuple


class Case(NamedTuple):
    """A sample of a family or a recipe, and the options of its conversion."""

    model: str
    layout: dict

    def __str__(self):
        return "-".join([self.model, *(f"{key}{size}" for key, size in self.layout.items())])


_DENSE = {"tp": 2, "pp": 2}
_EXPERTS = _DENSE | {"ep": 2, "etp": 1}

# Megatron-LM's own script builds these.
OF_MEGATRON_LM = [
    Case("deepseek_v3", _EXPERTS | {"first_stage_layers": 2}),
    Case("qwen3_5_text_tp2", _DENSE),
    Case("qwen3_next_ep2", {"ep": 2}),
    Case("nemotron_h_latent_moe", {"tp": 2}),
    Case("nemotron_h_mixed", _EXPERTS),
]
# Only Megatron-Bridge builds these.
OF_BRIDGE = [
    Case("deepseek_v4", {"pp": 2, "ep": 2, "first_stage_layers": 1}),
    Case("glm5_next", _EXPERTS),
    Case("qwen4_exp_text", {"tp": 2, "ep": 2, "etp": 1}),
    Case("qwen4_exp", {"tp": 2, "ep": 2, "etp": 1}),
    Case("qwen3_5", _DENSE),
    Case("qwen3_5_moe", _EXPERTS),
    Case("qwen3_vl", _DENSE),
    Case("qwen3_vl_moe_tp2", {"tp": 2, "ep": 2, "etp": 1}),
    Case("qwen2_5_vl", _DENSE),
    Case("glm4v_moe", _EXPERTS),
    Case("mistral3", _DENSE),
    Case("gemma", _DENSE),
    Case("gemma2", _DENSE),
    Case("gemma3", _DENSE | {"first_stage_layers": 4}),
    Case("gemma3_text", _DENSE | {"last_stage_layers": 4}),
    Case("gemma4", {"tp": 2}),
    Case("gemma4_text_per_layer", {"tp": 2}),
    Case("gemma4_text_moe", _EXPERTS | {"first_stage_layers": 2}),
    Case("olmoe", {"pp": 2, "ep": 2}),
    Case("olmoe", {"tp": 2}),
    Case("minimax_m2_tp2", _EXPERTS),
    Case("ernie4_5_moe", _EXPERTS | {"last_stage_layers": 1}),
    Case("olmo3", _DENSE),
    Case("exaone4", _DENSE),
]
