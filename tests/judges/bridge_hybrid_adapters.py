"""Megatron-Bridge saves a LoRA adapter of a hybrid model that we wrote, and gives its logits."""

from judges import bridge_engine, serving  # noqa: F401  (it installs the stand-ins)  # isort: skip


import torch
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import model_load_save
from megatron.core import parallel_state

from judges import adapting, on_cpu


def adapt(weights, destination, ids, **settings):
    on_cpu.join_process_group()
    ranks = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    model = model_load_save.load_megatron_model(
        weights,
        skip_temp_dist_context=True,
        use_cpu_init=True,
        mp_overrides={"tensor_model_parallel_size": ranks},
    )
    peft = LoRA(**settings)
    return adapting.save_with_bridge(model, peft, destination, ids)


serving.serve(adapt)
