"""Megatron-LM itself: its argument parser builds the model from the flags that we print, and its
`load_checkpoint` loads what we wrote. With the argument `engine`, on Transformer Engine's names."""

from judges import serving  # isort: skip
from judges import on_cpu  # isort: skip

import shlex
import sys

import torch
import torch.distributed as dist

on_cpu.without_triton()
ENGINE = "engine" in sys.argv
if ENGINE:
    from judges import engine_stand_in

    engine_stand_in.install()
    on_cpu.stand_in_for("transformer_engine", "transformer_engine_torch")
on_cpu.patch_megatron()

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer import attention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.training import argument_utils, arguments, checkpointing, global_vars  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402

# Only placeholders here. Without them Megatron uses torch.
attention.SplitAlongDim = moe_utils.te_general_gemm = None

# How to run, and the kernels that need a GPU. None of them describes the model.
_RUN_FLAGS = """
    --micro-batch-size 1 --seq-length 16 --train-iters 1 --lr 0.1 --eval-iters 0 --eval-interval 1
    --tokenizer-type NullTokenizer --vocab-size 8 --no-one-logger --distributed-backend gloo
    --use-cpu-initialization --no-masked-softmax-fusion --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-bias-dropout-fusion --no-bias-swiglu-fusion --no-rope-fusion
    --moe-token-dispatcher-type alltoall --no-save-optim --no-save-rng --no-load-optim --no-load-rng
"""


def _load(flags, float32):
    words = [word for word in shlex.split(flags) if not (float32 and word in ("--bf16", "--fp16"))]
    implementation = ["--transformer-impl", "transformer_engine" if ENGINE else "local"]
    sys.argv = ["pretrain_gpt.py", *implementation, *words, *_RUN_FLAGS.split()]
    args = arguments.parse_and_validate_args()
    global_vars.unset_global_variables()
    config = argument_utils.gpt_config_from_args(args)
    config.parallel_output = False
    on_cpu.join_process_group()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    run = argument_utils.pretrain_cfg_container_from_args(args, config)
    global_vars.set_global_variables(args, run)
    groups, virtual = (
        ProcessGroupCollection.use_mpu_process_groups(),
        args.virtual_pipeline_model_parallel_size,
    )
    chunks = [
        GPTModelBuilder(config).build_model(groups, vp_stage=stage).eval()
        for stage in (range(virtual) if virtual else [None])
    ]

    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    for parameter in parameters:  # Megatron does not notice a region that no chunk covers
        parameter.data.fill_(float("nan"))
    for chunk in chunks:  # nor, after a strict load fails, that its retry skipped keys
        chunk.load_state_dict = _always_strict(chunk.load_state_dict)
    dist_checkpointing.load = _naming_unused_tensors(dist_checkpointing.load)
    checkpointing.load_checkpoint(chunks, None, None)
    assert not any(parameter.isnan().any() for parameter in parameters), "a weight was not loaded"
    return chunks


def _always_strict(load):
    def strict_load(state, strict):
        missing, unexpected = result = load(state, strict=False)
        # Since 0.15 Megatron does not ask torch_dist for this entry, whoever wrote the checkpoint.
        missing = [key for key in missing if not key.endswith("core_attention._extra_state")]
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


@torch.no_grad()
def logits(flags, ids):
    chunks, tokens = _load(flags, float32=True), torch.tensor([ids])
    positions = torch.arange(len(ids))[None]
    future = torch.ones(1, 1, len(ids), len(ids)).triu(1).bool()
    carried, pipeline = [None], parallel_state.get_pipeline_model_parallel_group()
    for chunk in chunks:
        for rank in dist.get_process_group_ranks(pipeline):
            if rank == dist.get_rank():
                chunk.set_input_tensor(carried[0])
                carried = [chunk(tokens, positions, future)]
            dist.broadcast_object_list(carried, rank, pipeline)
    dist.barrier()
    return carried[0][0].tolist()


def resave(flags):
    """Load, then have Megatron save at the same layout. `flags` name the place with --save."""
    checkpointing.save_checkpoint(7, _load(flags, float32=False), None, None, 0)
    dist.barrier()


serving.serve(logits, resave)
