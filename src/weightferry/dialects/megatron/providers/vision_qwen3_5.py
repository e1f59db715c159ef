"""Qwen3.5 and 3.6 with their vision tower. Bridge 0.8 has one class for them, and 0.6 had two."""

from dataclasses import replace

from weightferry.dialects.common.tower_settings import QWEN3_5_IDS, VISION
from weightferry.dialects.megatron.bridge import deepstack_tower
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.providers.qwen3_5 import QWEN3_5
from weightferry.dialects.megatron.settings.model_config import named

_PACKAGE = "megatron.bridge.models.qwen_vl"
_LAYERS = "qwen35_vl_hybrid_stack_spec"
_STACK = {"hybrid_stack_spec": named(f"{_PACKAGE}.modeling_qwen35.hybrid_model.{_LAYERS}")}
_NESTING = Nesting(
    f"{_PACKAGE}.qwen35_vl_builder.Qwen35VLModelBuilder",
    f"{_PACKAGE}.qwen35_vl_config.Qwen35VLTransformerConfig",
    (VISION, *QWEN3_5_IDS, "bos_token_id", "eos_token_id", "patch_size", "temporal_patch_size"),
)


def _provider(model_type: str, stem: str, older_class: str, *, experts: bool) -> Provider:
    text = replace(
        QWEN3_5,
        classes=[f"{_PACKAGE}.qwen35_vl_config.Qwen35VLModelConfig", older_class],
        chosen_for=lambda a: (
            bool(a.deepstack_vision and a.attention_output_gate and not a.hc_lowrank)
            and experts == bool(a.num_experts)
        ),
        recognises=lambda cfg: experts == bool(cfg.raw("num_moe_experts")),
        layer_specs=[*QWEN3_5.layer_specs, _LAYERS],
        nesting=_NESTING,
        more_config=lambda model: QWEN3_5.more_config(model) | _STACK,
    )
    return deepstack_tower.with_tower(text, model_type, f"{stem}VisionConfig")


PROVIDERS = [
    _provider("qwen3_5", "Qwen3_5", "Qwen35VLModelProvider", experts=False),
    _provider("qwen3_5_moe", "Qwen3_5Moe", "Qwen35VLMoEModelProvider", experts=True),
]
