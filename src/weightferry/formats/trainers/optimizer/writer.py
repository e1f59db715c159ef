"""Lays out what Trainer needs beside the weights to resume a run."""

from dataclasses import replace
from typing import Any

from weightferry.containers import dcp, torch_file
from weightferry.containers.documents import json_bytes
from weightferry.dialects.hf import config
from weightferry.dialects.hf.spelling import DTYPE_KEYS
from weightferry.errors import RefusedError, some
from weightferry.formats.trainers.optimizer import progress
from weightferry.formats.trainers.optimizer.dcp import TRAINERS_FOLDER
from weightferry.formats.trainers.optimizer.parameters import Parameters
from weightferry.model.training import MOMENTS, TrainingSettings
from weightferry.plan import OutputFile
from weightferry.state_dict import StateDict, cannot_keep_training
from weightferry.tensors import DType, Tensor
from weightferry.tensors.generated import Constant

# What torch's AdamW has in each group, apart from the hyperparameters.
_SWITCHES = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused"), None),
    "decoupled_weight_decay": True,
}
# A resumed Trainer takes these from its state, whatever its arguments say.
INTERVALS = {"logging_steps": 1, "save_steps": 500, "eval_steps": 500}


def parameters_of(state: StateDict) -> Parameters:
    return Parameters(state.configs[config.NAME].values)


def with_masters(state: StateDict) -> StateDict:
    """Trainer keeps no master weights beside the model, so they are stored as its weights."""
    assert state.training
    file = state.configs[config.NAME]
    recorded = {key: "float32" for key in DTYPE_KEYS if key in file.values}
    configs = {config.NAME: file._replace(values=file.values | recorded)}
    return replace(state, tensors=state.training.slots["master"], configs=configs)


def whole(state: StateDict) -> list[OutputFile]:
    """For a run on one device or with DDP. Its optimizer takes the parameters by their places."""
    assert state.training
    entries, parameters = _entries(state), parameters_of(state)
    listed = set(map(parameters.name_of, state.tensors)) - set(frozen(state))
    try:
        groups = parameters.in_groups(parameters.in_order(listed, "The output"))
    except RefusedError as error:
        raise RefusedError(f"{error} Trainer's sharded form has names: choose --to fsdp.") from None
    numbers = {name: number for number, name in enumerate((*groups[0], *groups[1]))}
    content = {
        "state": {number: entries[name] for name, number in numbers.items() if name in entries},
        "param_groups": [
            group | {"params": [numbers[name] for name in names], "param_names": names}
            for group, names in zip(_groups(state.training.settings), groups, strict=True)
        ],
    }
    return [torch_file.lay_out("optimizer.pt", content), *_progress(state.training.settings)]


def sharded(state: StateDict, most_file_bytes: int) -> list[OutputFile]:
    """For a run with FSDP. Any number of ranks can load tensors that are stored whole."""
    assert state.training
    entries, training = _entries(state), state.training
    pieces = [
        whole_piece(f"optimizer.state.{name}.{kind}", tensor)
        for name, entry in entries.items()
        for kind, tensor in entry.items()
    ]
    groups = zip(_groups(training.settings), parameters_of(state).in_groups(entries), strict=True)
    objects = {
        f"optimizer.param_groups.{number}.{key}": value
        for number, (group, names) in enumerate(groups)
        for key, value in (group | {"params": names}).items()
    }
    files = dcp.lay_out(f"{TRAINERS_FOLDER}/", pieces, objects, most_file_bytes)
    return [*files, *_progress(training.settings)]


def whole_piece(key: str, tensor: Tensor) -> dcp.Piece:
    return dcp.Piece(key, tensor.shape, (0,) * len(tensor.shape), tensor)


def frozen(state: StateDict) -> list[str]:
    """The parameters that have no state, under their names in memory."""
    assert state.training
    parameters = parameters_of(state)
    names = map(parameters.name_of, sorted(state.training.untrained))
    return list(filter(parameters.is_trained, dict.fromkeys(names)))


def _entries(state: StateDict) -> dict[str, dict[str, Tensor]]:
    assert state.training
    training, parameters = state.training, parameters_of(state)
    if training.settings.embedding_lr is not None:
        raise cannot_keep_training(
            "The run gives the embedding and the head a learning rate of their own (decoupled_lr), "
            "and Trainer has one rate for all parameters."
        )
    if extra := list(filter(parameters.is_of_prediction_layer, state.tensors)):
        raise cannot_keep_training(
            f"transformers does not train the prediction layers ({some(extra, 1)}), so the run "
            "would not go on as it was."
        )
    moments = {slot: parameters.fused(training.slots[slot]) for slot in MOMENTS}
    left_out = set(frozen(state))
    # Each parameter needs a step of its own, because Adam counts it up in place.
    return {
        name: {"step": Constant((), DType.float32, training.settings.step)}
        | {slot: moments[slot][name] for slot in MOMENTS}
        for name in moments["exp_avg"]
        if parameters.is_trained(name) and name not in left_out
    }


def peak_lr(settings: TrainingSettings) -> float:
    return settings.schedule.peak_lr if settings.schedule else settings.peak_lr or settings.lr


def _groups(settings: TrainingSettings) -> list[dict[str, Any]]:
    shared = {"lr": settings.lr, "initial_lr": peak_lr(settings), "eps": settings.eps}
    decays = settings.weight_decay, settings.weight_decay if settings.decays_vectors else 0.0
    return [
        shared | _SWITCHES | {"betas": tuple(settings.betas), "weight_decay": decay}
        for decay in decays
    ]


def _progress(settings: TrainingSettings) -> list[OutputFile]:
    scheduler = {
        "base_lrs": [peak_lr(settings)] * 2,
        "last_epoch": settings.iteration,
        "_step_count": settings.iteration + 1,
        "_last_lr": [settings.lr] * 2,
        "lr_lambdas": [None, None],
    }
    state = settings.native.get(progress.NATIVE, {}).get("state") or {
        "global_step": settings.iteration,
        "max_steps": settings.total_steps or 0,
        "train_batch_size": settings.batch_size or 1,
        **INTERVALS,
        "stateful_callbacks": {"TrainerControl": {}},
    }
    return [
        OutputFile(progress.SCHEDULER, torch_file.without_tensors(scheduler)),
        OutputFile(progress.STATE, json_bytes(state)),
    ]
