"""Megatron-LM trains with Adam, saves, and resumes, at any layout.

Every step has its own random text, which depends on the step alone, so that any layout sees the
same data.
"""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

import shlex
import sys

import torch
import torch.distributed as dist

on_cpu.without_triton()

from judges import engine_stand_in  # noqa: E402
from judges.adam_stand_in import FusedAdam  # noqa: E402

engine_stand_in.install()
on_cpu.stand_in_for("transformer_engine", "transformer_engine_torch")
# With nothing else in this module, Megatron takes the gradient's norm with torch.
engine_stand_in._add_module(".pytorch.optimizers", FusedAdam=FusedAdam, FusedSGD=torch.optim.SGD)
del sys.modules["transformer_engine.pytorch.optimizers"].__path__
torch.full = on_cpu._on_cpu(torch.full)
torch.cuda.default_stream = torch.cuda.current_stream
torch.cuda.device_count = lambda: 1  # or Megatron would make no process groups
on_cpu.patch_megatron()

import argparse  # noqa: E402

from megatron.core import parallel_state  # noqa: E402
from megatron.core.distributed import finalize_model_grads  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.rerun_state_machine import RerunDataIterator  # noqa: E402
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

attention.SplitAlongDim = moe_utils.te_general_gemm = None  # only placeholders here
training.report_memory = lambda *args, **kwargs: None
_PARSER = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda parser: _PARSER


torch.Tensor.type = on_cpu.type_as_on_gpu

# What no checkpoint decides.
_FLAGS = "--micro-batch-size 1 --seq-length 8 --eval-iters 0 --eval-interval 1"


def _start(flags):
    words = shlex.split(flags)
    if "--tokenizer-type" not in words:
        words += ["--tokenizer-type", "NullTokenizer", "--vocab-size", "8"]
    sys.argv = ["pretrain_gpt.py", *_FLAGS.split(), *on_cpu.MEGATRON_FLAGS, *words]
    args = arguments.parse_and_validate_args()
    run = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args)
    )
    run.validate()
    run.finalize()
    on_cpu.join_process_group()
    global_vars.set_run_config(run)
    initialize.initialize_megatron(
        allow_no_cuda=True, skip_dependency_compilation=True, training=True
    )
    return args, *training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder,
        cfg_container=run,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


def _step(args, model, optimizer, scheduler, iteration, tokens):
    """The mean loss of the step's whole batch."""
    random = torch.Generator().manual_seed(iteration)
    texts = torch.randint(
        tokens, (args.global_batch_size, 1, args.seq_length + 1), generator=random
    )
    ranks = parallel_state.get_data_parallel_world_size()
    own = texts.chunk(ranks)[parallel_state.get_data_parallel_rank()]
    positions = torch.arange(args.seq_length)[None]
    future = torch.ones(1, 1, args.seq_length, args.seq_length).triu(1).bool()
    total = torch.zeros(())

    def mean_loss(losses):
        own_sum, count = losses.float().sum(), torch.tensor(losses.numel())
        total.add_(own_sum.detach())
        return own_sum, count.int(), {"lm loss": torch.stack([own_sum.detach(), count])}

    def forward_step(batches, chunk):
        text = next(batches)
        labels, mask = text[:, 1:].contiguous(), torch.ones(1, args.seq_length)
        return chunk(text[:, :-1], positions, future, labels=labels, loss_mask=mask), mean_loss

    config = unwrap_model(model[0]).config
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    batches = [RerunDataIterator(iter(own)) for _ in model]
    training.train_step(
        forward_step,
        batches if len(model) > 1 else batches[0],
        *(model, optimizer, scheduler, config, get_forward_backward_func(), iteration),
    )
    dist.all_reduce(total)
    return total.item() / args.tensor_model_parallel_size / texts[..., 1:].numel()


def train(flags, steps, tokens=50):
    """Goes on for `steps` steps on ids below `tokens`, and then saves if `flags` has --save."""
    args, model, optimizer, scheduler = _start(flags)
    progress = global_vars.get_train_state()
    found = {"start": progress.iteration, "samples": progress.consumed_train_samples}
    found |= {"losses": [], "rates": []}
    for _ in range(steps):
        found["rates"].append(max(group["lr"] for group in optimizer.param_groups))
        found["losses"].append(_step(args, model, optimizer, scheduler, progress.iteration, tokens))
        progress.iteration += 1
        progress.consumed_train_samples += args.global_batch_size
    if args.save:
        checkpointing.save_checkpoint(progress.iteration, model, optimizer, scheduler, 0)
        dist.barrier()
    return found


if __name__ == "__main__":
    serving.serve(train)
