"""Megatron's distributed optimizer lays out and saves the state of any model that Bridge builds."""

from judges import serving  # isort: skip
from judges import bridge_engine, on_cpu  # isort: skip  # noqa: F401 (it patches Megatron)

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from megatron.bridge.training import checkpointing, model_load_save
from megatron.bridge.training.config import (
    CheckpointConfig,
    ConfigContainer,
    LoggerConfig,
    SchedulerConfig,
    TrainingConfig,
)
from megatron.bridge.training.state import GlobalState, TrainState
from megatron.core import dist_checkpointing, parallel_state
from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.optimizer import distrib_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model

optimizers.Adam = distrib_optimizer.Adam = torch.optim.AdamW
optimizers.USING_PYTORCH_OPTIMIZER = True
# The optimizer knows only the names that the types have on a GPU.
torch.nn.Parameter.type = lambda parameter: torch.Tensor.type(parameter).replace(".", ".cuda.")


def _build(source, sizes, frozen=""):
    on_cpu.join_process_group()
    parallel_state.initialize_model_parallel(**sizes)
    overrides = sizes | {"sequence_parallel": sizes.get("tensor_model_parallel_size", 1) > 1}
    (model,) = model_load_save.load_megatron_model(
        source, skip_temp_dist_context=True, use_cpu_init=True, mp_overrides=overrides
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not (frozen and frozen in name)
    config = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, bucket_size=3000
    )
    wrapped = DistributedDataParallel(unwrap_model(model).config, config, model)
    settings = optimizers.OptimizerConfig(lr=0.1, bf16=True, use_distributed_optimizer=True)
    return wrapped, settings, optimizers.get_megatron_optimizer(settings, [wrapped])


def _masters(optimizer):
    """Each with the inner optimizer's states."""
    for inner in optimizer.chained_optimizers:
        for group in inner.param_groups:
            yield from ((master, inner.optimizer.state) for master in group["params"])


def resume(run, step_folder, sizes):
    """Bridge's own `load_checkpoint`, on a run whose moments are those that `save` sets."""
    model, settings, optimizer = _build(step_folder, sizes)
    for master, states in _masters(optimizer):
        master.data.fill_(float("nan"))
        states[master] = {name: master.detach().clone() for name in ("exp_avg", "exp_avg_sq")}
        states[master]["step"] = torch.tensor(0.0)
    state = GlobalState()
    state.cfg = ConfigContainer(
        model=model_load_save.load_model_config(step_folder)[0],
        train=TrainingConfig(micro_batch_size=1, global_batch_size=4, train_iters=20),
        optimizer=settings,
        checkpoint=CheckpointConfig(load=run),
        logger=LoggerConfig(),
        scheduler=SchedulerConfig(),
        dataset=None,
        tokenizer=None,
    )
    init_num_microbatches_calculator(
        0, global_batch_size=4, micro_batch_size=1, data_parallel_size=1
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    checkpointing.load_checkpoint(state, [model], optimizer, None, pg_collection=groups)
    for master, states in _masters(optimizer):
        first, second = states[master]["exp_avg"], states[master]["exp_avg_sq"]
        assert torch.equal(first, 2 * master) and torch.equal(second, master**2)  # noqa: PT018
    steps = {int(group["step"]) for group in optimizer.param_groups if group["params"]}
    return [*steps, state.train_state.step, state.train_state.consumed_train_samples]


def save(source, destination, sizes, frozen=""):
    """Each first moment is twice its weight, and each second one is the square of it.

    `sizes` has Megatron's parallel sizes. Parameters with `frozen` in their names are not trained.
    """
    model, _, optimizer = _build(source, sizes, frozen)
    for inner in optimizer.chained_optimizers:
        for master in (each for group in inner.param_groups for each in group["params"]):
            moments = {"exp_avg": 2 * master.detach(), "exp_avg_sq": master.detach() ** 2}
            inner.optimizer.state[master] = moments | {"step": torch.tensor(7.0)}
        for group in inner.param_groups:
            group["step"] = 7

    metadata = {"distrib_optim_sharding_type": "dp_reshardable", "singleton_local_shards": False}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": unwrap_model(model).sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    Path(destination).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, destination)
    if dist.get_rank() == 0:
        _describe(Path(source), Path(destination), sizes)
    return [name for name, _ in unwrap_model(model).named_parameters()]


def _describe(source, destination, sizes):
    """The files that Bridge puts beside the tensors."""
    config = yaml.safe_load((source / "run_config.yaml").read_text())
    config["model"].get("transformer", config["model"]).update(sizes)
    config |= {"train": {"global_batch_size": 4, "train_iters": 20}}
    (destination / "run_config.yaml").write_text(yaml.safe_dump(config))
    progress = TrainState(step=8, consumed_train_samples=32)
    torch.save(progress.state_dict(), destination / "train_state.pt")
    shutil.copy(source / "weightferry.json", destination)


if __name__ == "__main__":
    serving.serve(save, resume)
