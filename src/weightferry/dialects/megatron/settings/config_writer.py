"""The model config that we write for Megatron-Bridge and NeMo."""

from weightferry.dialects.megatron import padding
from weightferry.dialects.megatron.settings.model_config import BRIDGE_TABLE, named, plain_class
from weightferry.mapping.settings import Table, Values
from weightferry.model import Architecture, Model
from weightferry.model.rope import YarnScaling
from weightferry.tensors import DType

_MIXED_LAYERS = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
_DELTA_NET_LAYERS = (
    "megatron.core.models.gpt.experimental_attention_variant_module_specs."
    "get_transformer_block_with_experimental_attention_variant_spec"
)
_DEEPSEEK_LAYERS = "megatron.bridge.models.deepseek.attention.get_deepseek_decoder_block_spec"


def for_bridge(model: Model) -> Values:
    """The `model` section. Bridge's default layers are all alike, and have no latent attention."""
    a = model.architecture
    config = {
        "_target_": plain_class(a),
        **written(a, model.dtype, BRIDGE_TABLE),
        "vocab_size": padding.true_size(model),  # Bridge skips the stored rows beyond it
        # Bridge's training fails to load a checkpoint without these, whatever its own layout is.
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }
    if a.has_single_blocks:
        config["is_hybrid_model"] = True
    elif a.linear_attention_layers:
        config["transformer_layer_spec"] = named(_DELTA_NET_LAYERS)
        config["hetereogenous_dist_checkpoint"] = True  # Megatron spells it so
    elif a.latent_attention or a.dense_layers:
        # megatron-core's own would put a norm before a query that has no bottleneck.
        spec = _DEEPSEEK_LAYERS if a.latent_attention and not a.q_lora_rank else _MIXED_LAYERS
        config["transformer_layer_spec"] = {
            "_target_": spec,
            "_partial_": True,
            "use_transformer_engine": True,
        }
    return config


def written(a: Architecture, dtype: DType, table: Table) -> Values:
    """None is written too, since a class may have another default."""
    return table.write(a) | {
        "num_moe_experts": a.num_experts or None,
        "vocab_size": a.vocab_size,
        "params_dtype": named(f"torch.{dtype}"),
        "bf16": dtype is DType.bfloat16,
        "fp16": dtype is DType.float16,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        **kernel_settings(a),
    }


def kernel_settings(a: Architecture) -> Values:
    """How to compute the model. `args` and the model config spell these alike."""
    settings: Values = {}
    if a.router_bias:
        # DeepSeek and GLM route in float32. In 16 bits, near scores would choose other experts.
        settings["moe_router_dtype"] = "fp32"
    if a.latent_attention and not isinstance(a.rope_scaling, YarnScaling):
        settings["apply_rope_fusion"] = False  # Megatron has that kernel only for YaRN
    return settings
