"""Megatron-Bridge saves a LoRA adapter of a hybrid model that we wrote, and gives its logits."""

from judges import bridge_engine, serving  # noqa: F401  (it installs the stand-ins)  # isort: skip

import functools
from unittest import mock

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
    model = peft(model)
    peft.set_params_to_save(model)
    adapting.randomise_adapters(model[0])
    with_peft = functools.partial(model_load_save.ConfigContainer, peft=peft)
    with mock.patch.object(model_load_save, "ConfigContainer", with_peft):
        model_load_save.save_megatron_model(model, destination)
    shards = [None] * ranks
    torch.distributed.all_gather_object(shards, adapting.logits(model[0].eval(), ids))
    return torch.cat([torch.tensor(shard) for shard in shards], dim=1).tolist()


serving.serve(adapt)
