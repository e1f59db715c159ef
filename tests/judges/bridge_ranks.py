"""Megatron-Bridge's model on several ranks, which judges rank files. `bridge_engine` serves it."""

from pathlib import Path

import torch
import torch.distributed as dist
from megatron.bridge.training import checkpointing, model_load_save
from megatron.core import parallel_state, tensor_parallel
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import get_checkpoint_name
from safetensors.torch import load_file

from judges import adapting, on_cpu


def output_of_ranks(statements, inputs):
    """Runs the report's `statements`. `inputs` is a file with transformers' arguments."""
    (model,) = _run(statements)["model"]
    return _of_every_rank(_output(model, inputs))[-1]


def compare_ranks(statements, whole, resaved, inputs):
    """Gives the logits too, and the keys of the tensors that are wrong in some rank's file.

    Each must be what Megatron gives that rank when it divides the torch_dist checkpoint `whole`.
    Every rank then saves those tensors into the run `resaved`.
    """
    names = _run(statements)
    (model,), ours = names["model"], names["saved"]
    theirs = {k: v for k, v in model.state_dict().items() if "_extra_state" not in k}
    for tensor in theirs.values():
        tensor.zero_()
    checkpointing._load_model_weights_from_checkpoint(whole, [model])
    wrong = {k for k, tensor in theirs.items() if not torch.equal(tensor, ours[k].to(tensor))}
    wrong -= _unused_heads(model)

    file = Path(get_checkpoint_name(resaved, 7))
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict_for_save_checkpoint(), "iteration": 7}, file)
    wrong = sorted(set().union(*_of_every_rank(wrong)))
    model.load_state_dict(ours | names["extra"])
    return {"wrong": wrong, "logits": _of_every_rank(_output(model, inputs))[-1]}


def _config_for_a_cpu(path, load=model_load_save.load_model_config):
    config, args = load(path)
    config.use_cpu_initialization, config.perform_initialization = True, False
    return config, args


def _run(statements):
    on_cpu.join_process_group()
    model_load_save.load_model_config = _config_for_a_cpu
    exec(statements, names := {})
    return names


def _of_every_rank(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def _unused_heads(model):
    """Beside prediction layers, a tied head is their embedding, and its own matrix stays empty."""
    return {
        f"{name}.output_layer.weight".lstrip(".")
        for name, module in unwrap_model(model).named_modules()
        if getattr(module, "mtp_process", False) and module.share_embeddings_and_output_weights
    }


@torch.no_grad()
def _output(model, inputs):
    """That of the last stage. Each other stage hands its own to the next."""
    if not parallel_state.is_pipeline_first_stage():
        received = [None]
        dist.recv_object_list(received, parallel_state.get_pipeline_model_parallel_prev_rank())
        unwrap_model(model).set_input_tensor(received)
    found = adapting.output_for(model.eval(), load_file(inputs))
    if not parallel_state.is_pipeline_last_stage():
        dist.send_object_list([found], parallel_state.get_pipeline_model_parallel_next_rank())
        return None
    if not isinstance(getattr(unwrap_model(model), "output_layer", None), torch.nn.Linear):
        found = tensor_parallel.gather_from_tensor_model_parallel_region(found)
    return found[0].tolist()
