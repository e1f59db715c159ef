"""Megatron-Bridge builds and runs the model of a `run_config.yaml`, with its own layer specs."""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

on_cpu.without_triton()

from judges import engine_stand_in  # noqa: E402

engine_stand_in.install()
on_cpu.stand_in_for(*on_cpu.NEEDED_BY_BRIDGE, "transformer_engine_torch")
on_cpu.patch_megatron()

import functools  # noqa: E402

import megatron.training  # noqa: E402
from megatron.bridge.training import model_load_save  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.transformer import TransformerConfig, attention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

from judges import adapting  # noqa: E402

# Only placeholders here. Without them Megatron uses torch.
attention.SplitAlongDim = moe_utils.te_general_gemm = None


def _without_kernels(config, finish=TransformerConfig.__post_init__):
    for name in vars(config):
        if name.endswith("_fusion") or name == "persist_layer_norm":
            setattr(config, name, False)
    finish(config)


TransformerConfig.__post_init__ = _without_kernels


def logits(call, ids):
    """`call` is the Python expression that the report prints."""
    on_cpu.join_process_group()
    parallel_state.initialize_model_parallel()
    model_load_save.load_megatron_model = functools.partial(
        model_load_save.load_megatron_model, skip_temp_dist_context=True, use_cpu_init=True
    )
    (model,) = eval(call, {"megatron": megatron})
    return adapting.logits(model.eval(), ids)


serving.serve(logits)
