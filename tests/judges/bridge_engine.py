"""Megatron-Bridge builds and runs the model of a `run_config.yaml`, with its own layer specs."""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

# Gemma 4 uses FlexAttention, whose compiler must find Triton absent.
import torch._inductor.compile_fx  # isort: skip

on_cpu.without_triton()

from judges import engine_stand_in, recurrent_stand_in  # noqa: E402

engine_stand_in.install(engine_stand_in.WITH_SINKS)
on_cpu.stand_in_for(*on_cpu.NEEDED_BY_BRIDGE, "transformer_engine_torch", "mamba_ssm")
recurrent_stand_in.install()
on_cpu.patch_megatron()

import functools  # noqa: E402
import gc  # noqa: E402
import sys  # noqa: E402

import megatron.training  # noqa: E402
from megatron.bridge.training import model_load_save  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from judges import adapting, bridge_ranks, indexer_stand_in  # noqa: E402

indexer_stand_in.install()

_WITHOUT_A_GPU = {
    # Only placeholders here. Without them Megatron uses torch.
    "SplitAlongDim": None,
    "te_general_gemm": None,
}
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron."):
        vars(_module).update({k: v for k, v in _WITHOUT_A_GPU.items() if k in vars(_module)})
        if _name.endswith(".minimax_m2_bridge"):
            _module.torch = on_cpu.TorchWithoutCuda()


def _without_kernels(config, finish=TransformerConfig.__post_init__):
    for name in vars(config):
        if name.endswith("_fusion") or name in ("persist_layer_norm", "moe_shared_expert_overlap"):
            setattr(config, name, False)
    finish(config)


TransformerConfig.__post_init__ = _without_kernels


def _load(call):
    on_cpu.join_process_group()
    parallel_state.initialize_model_parallel()
    # The process group exists, and the weights belong on the CPU.
    on_this_cpu = {"skip_temp_dist_context": True, "use_cpu_init": True}
    names = {"megatron": megatron}
    is_program = "; model = " in f"; {call}"
    loader = "build_and_load_model" if "build_and_load_model(" in call else "load_megatron_model"
    setattr(
        model_load_save, loader, functools.partial(getattr(model_load_save, loader), **on_this_cpu)
    )
    exec(call if is_program else f"model = {call}", names)
    (model,) = names["model"]
    return model.eval()


def logits(call, ids):
    """`call` is what the report prints: an expression, or statements that set `model`."""
    return adapting.logits(_load(call), ids)


@torch.no_grad()
def logits_for(call, inputs):
    """`inputs` is a safetensors file with transformers' arguments, which may include an image."""
    return adapting.output_for(_load(call), load_file(inputs))[0].tolist()


if __name__ == "__main__":
    gc.freeze()  # Bridge collects after each load, which would copy every page in every fork
    serving.serve(logits, logits_for, bridge_ranks.output_of_ranks, bridge_ranks.compare_ranks)
