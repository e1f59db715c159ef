"""Megatron-Bridge's own conversions: a second reader of our output, and a peer for speed."""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

import resource

on_cpu.without_triton()
on_cpu.patch_megatron()

# These must find Transformer Engine absent, whereas Bridge will not import without it.
import megatron.core.models.gpt.gpt_layer_specs  # noqa: E402
import megatron.training  # noqa: E402, F401
import torch  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.extensions import transformer_engine  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

on_cpu.stand_in_for(*on_cpu.NEEDED_BY_BRIDGE)
for name, value in list(vars(transformer_engine).items()):
    if name.startswith("TE") and not isinstance(value, type):  # Bridge subclasses them
        setattr(transformer_engine, name, type(name, (torch.nn.Module,), {}))

from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.models import gpt_provider  # noqa: E402


def _with_plain_torch(config, finish=TransformerConfig.__post_init__):
    config.transformer_impl, config.use_cpu_initialization = "local", True
    config.apply_rope_fusion = config.persist_layer_norm = config.masked_softmax_fusion = False
    config.gradient_accumulation_fusion = config.moe_grouped_gemm = False
    config.moe_permute_fusion = False
    finish(config)


TransformerConfig.__post_init__ = _with_plain_torch
gpt_provider.transformer_engine_layer_spec = gpt_provider.local_layer_spec


def _peak_bytes(convert):
    on_cpu.join_process_group()
    parallel_state.initialize_model_parallel()
    convert()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def from_hf(source, destination):
    return _peak_bytes(lambda: AutoBridge.import_ckpt(source, destination))


def to_hf(source, destination, twin):
    """Bridge takes the config and the tokenizer from `twin`."""
    bridge = AutoBridge.from_hf_pretrained(twin)
    return _peak_bytes(lambda: bridge.export_ckpt(source, destination, show_progress=False))


if __name__ == "__main__":
    serving.serve(from_hf, to_hf)
