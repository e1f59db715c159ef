"""Stands in for `torchrun pretrain_gpt.py`, which no package has.

As that script does, it hands a forward step to Megatron-LM's `pretrain`. So the flags, the data
set, the training loop, its log and its checkpoints are Megatron's own.
"""

from judges import serving  # isort: skip
from judges import megatron_training, on_cpu  # noqa: F401  # isort: skip

import contextlib
import functools
import io
import os
import sys
import types

import numpy as np
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize, losses, training
from megatron.training.datasets import providers


def _sample_starts(sizes, order, length, epochs, tokens_per_epoch, drop_last, extra_token):
    """The document and the offset at which each sample starts."""
    assert drop_last
    starts = np.arange((epochs * tokens_per_epoch - extra_token) // length + 1) * length
    ends = np.cumsum(sizes[order])
    documents = np.searchsorted(ends, starts, side="right")
    return np.stack([documents, starts - (ends - sizes[order])[documents]], 1).astype(np.int32)


# The wheel has this function compiled, but only for Python 3.12.
_helpers = sys.modules["megatron.core.datasets.helpers_cpp"] = types.ModuleType("helpers_cpp")
_helpers.build_sample_idx_int32 = _helpers.build_sample_idx_int64 = _sample_starts

training.initialize_megatron = functools.partial(
    initialize.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
)
training.set_jit_fusion_options = training.warmup_training_kernels = lambda *args, **kwargs: None


def _datasets(sizes):
    return providers.build_gpt_datasets(sizes)


_datasets.is_distributed = True


def pretrain_gpt(folder, flags):
    """Gives what the ranks printed, and the ids and the labels of each sample that they saw."""
    os.chdir(folder)
    sys.argv = ["pretrain_gpt.py", *flags, *on_cpu.MEGATRON_FLAGS]
    samples = []

    def forward_step(batches, model):
        batch = next(batches)
        samples.extend(zip(batch["tokens"].tolist(), batch["labels"].tolist(), strict=True))
        inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
        output = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
        return output, functools.partial(losses.language_model_loss, batch["loss_mask"])

    with contextlib.redirect_stdout(io.StringIO()) as log:
        args = arguments.parse_and_validate_args()
        model = argument_utils.gpt_config_from_args(args)
        data = argument_utils.gpt_data_config_from_args(args)
        run = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
        global_vars.set_run_config(run)
        on_cpu.join_process_group()
        with contextlib.suppress(SystemExit):  # this is how --exit-interval ends a run
            training.pretrain(run, _datasets, ModelType.encoder_or_decoder, forward_step)
    on_cpu.join_process_group()
    logs = [None] * dist.get_world_size()
    dist.all_gather_object(logs, log.getvalue())
    return {"log": "".join(logs), "samples": samples}


def python(folder, code):
    """Runs code that imports Megatron, and gives what it printed."""
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as log:
        exec(code, {})
    return log.getvalue()


serving.serve(pretrain_gpt, python)
