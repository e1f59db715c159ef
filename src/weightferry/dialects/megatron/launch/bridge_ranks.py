"""Rank files of a model that only Megatron-Bridge builds.

Bridge's own loader takes no rank files. So Bridge builds each rank's part of the model from
`run_config.yaml`, and torch loads that rank's file into it.
"""

from weightferry.dialects.megatron.launch import command_line
from weightferry.dialects.megatron.parallel import Layout
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.model import Architecture

_BUILDER = (
    "from megatron.bridge.models.model_provider import build_distributed_models",
    "from megatron.core.process_groups_config import ProcessGroupCollection as Groups",
    "model = build_distributed_models(config, Groups.use_mpu_process_groups(), "
    "wrap_with_ddp=False)",
)
_PROVIDER = ("model = config.provide_distributed_model(wrap_with_ddp=False)",)


def settings(a: Architecture, layout: Layout) -> Values:
    """Those of the model's config that give each rank the tensors of its file."""
    return {
        **_sizes(layout),
        **end_stages(layout),
        "vocab_size": a.vocab_size,  # with its padding, since nothing can skip rows of a rank file
        "make_vocab_size_divisible_by": layout.tp,  # or dense Gemma 4 would pad it again
        "moe_grouped_gemm": a.num_experts > 0,
        "sequence_parallel": layout.needs_sequence_parallel(a),
    }


def end_stages(layout: Layout) -> Values:
    return {
        "num_layers_in_first_pipeline_stage": layout.first_stage_layers,
        "num_layers_in_last_pipeline_stage": layout.last_stage_layers,
    }


def _sizes(layout: Layout) -> Values:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }


def how_to_load(
    a: Architecture,
    layout: Layout,
    paths: command_line.Paths,
    findings: Findings,
    *,
    has_builder: bool,
) -> str:
    """Statements that leave this rank's part in `model`, a list as Bridge's loader gives."""
    count = layout.processes()
    each = f" in each of {count} processes, or of a multiple of that" if count > 1 else ""
    findings.warn(
        "Only Megatron-Bridge builds this model, and its own loader and training script take no "
        "rank files. For those, convert with --to megatron. To load the rank files in your own "
        f"program, start torch.distributed and then run the statements below{each}."
    )
    sizes = ", ".join(f"{key}={size}" for key, size in _sizes(layout).items())
    return "; ".join(
        [
            "import torch",
            f"from {command_line.BRIDGE} import load_model_config",
            "from megatron.core import parallel_state, tensor_parallel",
            "from megatron.training.checkpointing import get_checkpoint_name",
            f"parallel_state.initialize_model_parallel({sizes})",
            "tensor_parallel.model_parallel_cuda_manual_seed(0)",
            f"config = load_model_config({paths.weights!r})[0]",
            *([command_line.score_head_hook(a)] if a.num_labels else []),
            "config.finalize()",
            *(_BUILDER if has_builder else _PROVIDER),
            f"saved = torch.load(get_checkpoint_name({paths.run!r}, 0, release=True))['model']",
            # Like Bridge's loader, this leaves Transformer Engine's bookkeeping as it was built.
            "extra = {k: v for k, v in model[0].state_dict().items() if '_extra_state' in k}",
            "model[0].load_state_dict(saved | extra)",
        ]
    )
