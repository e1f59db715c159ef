"""Megatron-LM itself: it parses the flags that we print, builds the model and the optimizer, loads
what we wrote and trains for one step. With the argument `engine`, on Transformer Engine's names."""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

import argparse
import os
import shlex
import sys

import torch
import torch.distributed as dist

on_cpu.without_triton()
ENGINE = "engine" in sys.argv
if ENGINE:
    from judges import engine_stand_in, recurrent_stand_in

    engine_stand_in.install(engine_stand_in.WITH_SINKS)
    on_cpu.stand_in_for("transformer_engine", "transformer_engine_torch", "fla", "mamba_ssm")
    recurrent_stand_in.install()
    sys.modules["transformer_engine.pytorch.optimizers"] = None  # Megatron then takes torch's
on_cpu.patch_megatron()

from megatron.core import dist_checkpointing, tensor_parallel  # noqa: E402
from megatron.core.distributed import finalize_model_grads  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer import attention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402
from megatron.training import (  # noqa: E402
    argument_utils,
    arguments,
    checkpointing,
    global_vars,
    initialize,
    training,
)

from judges import indexer_stand_in  # noqa: E402

indexer_stand_in.install()

# Only placeholders here. Without them Megatron uses torch.
attention.SplitAlongDim = moe_utils.te_general_gemm = None


torch.nn.Parameter.type = on_cpu.type_as_on_gpu

# Building the parser takes most of a call's time, so every fork gets this one.
_PARSER = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda parser: _PARSER

# What the report leaves to the user: how long and how fast to train, and on how much at once.
_USER_FLAGS = """
    --micro-batch-size 1 --train-iters 1 --eval-iters 0 --eval-interval 1
    --optimizer sgd --lr 0.1 --lr-decay-style constant --weight-decay 0 --clip-grad 0
"""


def _configure(flags, length, extra=(), fork_flags=()):
    """The start of pretrain_gpt.py. `fork_flags` are those that the user adds to its parser."""

    def add_fork_flags(parser):
        for flag in fork_flags:
            parser.add_argument(flag, type=float, default=argparse.SUPPRESS)
        return parser

    words = shlex.split(flags)
    if "--tokenizer-type" not in words:  # the checkpoint has none, so the user must bring one
        words += ["--tokenizer-type", "NullTokenizer", "--vocab-size", "8"]
    if "--num-virtual-stages-per-pipeline-rank" in words:  # each stage needs a batch to work on
        words += ["--global-batch-size", os.environ["WORLD_SIZE"]]
    sys.argv = ["pretrain_gpt.py", *_USER_FLAGS.split(), f"--seq-length={length}", *extra, *words]
    args = arguments.parse_and_validate_args(add_fork_flags)
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"  # as in the script of that name
    model = getattr(argument_utils, f"{kind}_config_from_args")(args)
    run = argument_utils.pretrain_cfg_container_from_args(args, model)
    run.validate()
    run.finalize()
    return run


def validate(flags, world_size=1, fork_flags=()):
    """Megatron's own checks of the flags alone, as on a machine that has the fused kernels."""
    os.environ["WORLD_SIZE"] = str(world_size)
    rope_utils.fused_apply_rotary_pos_emb = rope_utils.fused_apply_rotary_pos_emb_thd = object()
    config = _configure(flags, 16, fork_flags=fork_flags).model.transformer
    return {"moe_router_dtype": config.moe_router_dtype}


def _start(flags, length, fork_flags=()):
    """As `pretrain` starts, but that no fault of the load goes unnoticed."""
    run = _configure(flags, length, on_cpu.MEGATRON_FLAGS, fork_flags)
    on_cpu.join_process_group()
    global_vars.set_run_config(run)
    torch.cuda.device_count = lambda: 1  # or Megatron would make no process groups
    initialize.initialize_megatron(
        allow_no_cuda=True, skip_dependency_compilation=True, training=True
    )
    training.load_checkpoint = _load_checkpoint
    return training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder,
        cfg_container=run,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


def _load_checkpoint(model, *args, **kwargs):
    parameters = [parameter for chunk in model for parameter in chunk.parameters()]
    for parameter in parameters:  # Megatron does not notice a region that no chunk covers
        parameter.data.fill_(float("nan"))
    for chunk in unwrap_model(model):  # nor, after a strict load fails, that its retry skipped keys
        chunk.load_state_dict = _always_strict(chunk.load_state_dict)
    dist_checkpointing.load = _naming_unused_tensors(dist_checkpointing.load)
    result = checkpointing.load_checkpoint(model, *args, **kwargs)
    assert not any(parameter.isnan().any() for parameter in parameters), "a weight was not loaded"
    return result


def _always_strict(load):
    def strict_load(state, strict):
        missing, unexpected = result = load(state, strict=False)
        # Since 0.15 Megatron does not ask torch_dist for this entry, whoever wrote the checkpoint.
        missing = [key for key in missing if not key.endswith("core_attention._extra_state")]
        if not ENGINE:  # with Transformer Engine installed, the last norm would be one of its own
            unexpected = [k for k in unexpected if k != "decoder.final_layernorm._extra_state"]
        assert not missing + unexpected, f"missing: {missing}; unexpected: {unexpected}"
        return result

    return strict_load


def _naming_unused_tensors(load):
    def strict_load(state, path, *args, **kwargs):
        loaded, unused, absent = load(state, path, *args, **kwargs | {"strict": "return_all"})
        unused = [key for key in unused if "_extra_state" not in key]
        assert not unused, f"unused in the checkpoint: {sorted(unused)}"
        assert not absent, f"absent from the checkpoint: {sorted(absent)}"
        return loaded

    return strict_load


def _step(model, optimizer, scheduler, ids):
    """Megatron's `train_step`. Gives the loss and all the logits, on every rank."""
    tokens, found = torch.tensor([ids]), {}
    positions = torch.arange(len(ids))[None]
    future = torch.ones(1, 1, len(ids), len(ids)).triu(1).bool()
    predicted = (positions < len(ids) - 1).float()  # the last token has no label

    def keep_logits(layer, inputs, outputs):
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(outputs[0].detach())
        found["logits"] = whole[:, 0].float().clone()  # the loss overwrites them

    def mean_loss(losses):
        total, count = (losses.float() * predicted).sum(), predicted.sum()
        found["loss"] = (total / count).item()
        return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}

    def forward_step(batches, chunk):
        labels = tokens.roll(-1)
        return chunk(tokens, positions, future, labels=labels, loss_mask=predicted), mean_loss

    last = [chunk for chunk in unwrap_model(model) if chunk.post_process]
    hooks = [chunk.output_layer.register_forward_hook(keep_logits) for chunk in last]
    assert all(chunk.training for chunk in model)
    config = unwrap_model(model[0]).config
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    batches = [None] * len(model) if len(model) > 1 else None
    schedule = get_forward_backward_func()
    training.train_step(forward_step, batches, model, optimizer, scheduler, config, schedule, 0)
    assert all(p.isfinite().all() for chunk in model for p in chunk.parameters())
    for hook in hooks:
        hook.remove()
    shared = [found]
    dist.broadcast_object_list(shared, dist.get_world_size() - 1)
    return shared[0]


def train(flags, ids, steps=1, with_logits=True, fork_flags=()):
    """The loss of each step, all on the same text, and all the logits of the first."""
    started = _start(flags, len(ids), fork_flags)
    found = [_step(*started, ids) for _ in range(steps)]
    return {
        "losses": [step["loss"] for step in found],
        "logits": found[0]["logits"].tolist() if with_logits else None,
    }


def logits(flags, ids):
    """Those of a first training step. 16-bit weights run in float32, to show small faults."""
    words = [word for word in shlex.split(flags) if word not in ("--bf16", "--fp16")]
    return train(shlex.join(words), ids)["logits"]


def resave(flags):
    """Load, then have Megatron save at the same layout. `flags` name the place with --save."""
    checkpointing.save_checkpoint(7, _start(flags, 16)[0], None, None, 0)
    dist.barrier()


serving.serve(validate, train, logits, resave)
