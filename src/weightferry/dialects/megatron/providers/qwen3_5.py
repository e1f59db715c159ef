"""The language models of Qwen3.5 and 3.6, which Bridge 0.8 builds as hybrid models."""

from weightferry.dialects.common.layer_pattern import ATTENTION
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.settings.model_config import named
from weightferry.dialects.megatron.settings.pattern import DELTA_NET
from weightferry.model import Model

_PACKAGE = "megatron.bridge.models.qwen.modeling_qwen35"
_LAYERS = "qwen35_hybrid_stack_spec"


def _is_imported(model: Model) -> bool:
    """Bridge's recipes load only this class. A run of the plain one keeps its own numbers."""
    is_qwen3_5 = str(model.family).startswith("qwen3_5") and model.has_hf_config
    return is_qwen3_5 and not model.architecture.num_labels


QWEN3_5 = Provider(
    classes=[f"{_PACKAGE}.model_config.Qwen35HybridModelConfig"],
    preferred_for=_is_imported,
    family=lambda a: "qwen3_5_moe_text" if a.num_experts else "qwen3_5_text",
    layer_specs=[_LAYERS],
    nesting=Nesting(f"{_PACKAGE}.model_config.Qwen35HybridModelBuilder"),
    more_config=lambda model: {
        "hybrid_stack_spec": named(f"{_PACKAGE}.hybrid.{_LAYERS}"),
        VARIANT: "gdn",
    },
    mixer_letter=lambda a, layer: DELTA_NET if layer in a.linear_attention_layers else ATTENTION,
)

PROVIDERS = [QWEN3_5]
