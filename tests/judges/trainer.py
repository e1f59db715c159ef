"""transformers' Trainer, alone or with FSDP2, running the call that our report prints."""

from judges.serving import serve  # isort: skip

import os
from functools import partial
from types import SimpleNamespace

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import transformers
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

# None of these changes what is computed, but for the fixed order of the data.
_QUIETLY = {
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def _join_as_gpus():
    """accelerate turns FSDP on only for accelerators."""
    rank, ranks = os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(LOCAL_RANK=rank, LOCAL_WORLD_SIZE=ranks, GLOO_SOCKET_IFNAME="lo")
    store = f"file://{os.environ['JUDGE_SCRATCH']}/store"
    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(ranks))
    state, barrier = accelerate.PartialState, dist.barrier
    state._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    state.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


class _Watcher(transformers.TrainerCallback):
    """Saves the state that training begins with, and stops after a number of steps."""

    def __init__(self, loaded, last_step):
        self.loaded, self.last_step, self.losses, self.adam_steps = loaded, last_step, [], []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        tensors = {}
        for name, parameter in model.named_parameters():
            tensors[f"master/{name}"] = _whole(parameter)
            for slot, value in optimizer.state.get(parameter, {}).items():
                tensors[f"{slot}/{name}"] = _whole(value)
        if self.loaded and state.is_world_process_zero:
            save_file(tensors, self.loaded)

    def on_step_end(self, args, state, control, optimizer, **_):
        self.adam_steps = sorted({int(entry["step"]) for entry in optimizer.state.values()})
        control.should_training_stop = state.global_step >= self.last_step

    def on_log(self, args, state, control, logs, **_):
        self.losses += [float(logs["loss"])] if "loss" in logs else []


def run(call, last_step, loaded=None):
    """`loaded` names a file for the weights and the optimizer state before the first step."""
    ranks, watcher = int(os.environ["WORLD_SIZE"]), _Watcher(loaded, last_step)
    os.chdir(os.environ["JUDGE_SCRATCH"])
    torch.set_num_threads(1)
    if ranks > 1:
        _join_as_gpus()
    else:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    rows = torch.randint(40, (240, 8), generator=torch.Generator().manual_seed(0))
    watched = SimpleNamespace(
        AutoConfig=transformers.AutoConfig,
        AutoModelForCausalLM=transformers.AutoModelForCausalLM,
        Trainer=partial(Trainer, callbacks=[watcher]),
        TrainingArguments=partial(TrainingArguments, **_QUIETLY, use_cpu=ranks == 1),
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    eval(call, {"transformers": watched, "data": data, "ranks": ranks})
    return {"losses": watcher.losses, "adam_steps": watcher.adam_steps}


if __name__ == "__main__":
    _ = (
        transformers.LlamaForCausalLM,
        transformers.Qwen3MoeForCausalLM,
    )  # once, and not in each fork
    serve(run)
