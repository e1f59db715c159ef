"""Megatron-Bridge adds an adapter to a model, saves it as a fine-tuning run does, and runs both."""

from judges import serving  # isort: skip
from judges import bridge, on_cpu  # isort: skip

import functools
from importlib import import_module

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention

from judges import adapting


def _with_value_size(self, *args, init=DotProductAttention.__init__, **options):
    """Latent attention tells it the size of a value head, as Transformer Engine's takes it."""
    options.pop("k_channels", None)
    size = options.pop("v_channels", None)
    init(self, *args, **options)
    if size:
        self.hidden_size_per_partition = size * self.num_attention_heads_per_partition


DotProductAttention.__init__ = _with_value_size
multi_latent_attention.QuantizedTensor = on_cpu.unused_class("QuantizedTensor")


def adapt(base, destination, ids, kind="lora.LoRA", **settings):
    on_cpu.join_process_group()
    ranks = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    converter = bridge.AutoBridge.from_hf_pretrained(base)
    provider = converter.to_megatron_provider()
    provider.tensor_model_parallel_size = ranks
    if provider.multi_latent_attention:  # whose own layers are Transformer Engine's
        provider.transformer_layer_spec = functools.partial(
            get_gpt_decoder_block_spec, use_transformer_engine=False, normalization="RMSNorm"
        )
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False)
    module, name = kind.split(".")
    peft = getattr(import_module(f"megatron.bridge.peft.{module}"), name)(**settings)
    return adapting.save_with_bridge(model, peft, destination, ids)


serving.serve(adapt)
