"""The whole params file of a run, for a later release.

It keeps its layout: every release reads the flat one, and those from 2.3 on the trainer's too.
"""

from copy import deepcopy
from typing import Any

from weightferry.containers.documents import Document
from weightferry.dialects.cerebras import training
from weightferry.dialects.cerebras.params import section
from weightferry.dialects.cerebras.releases import Release
from weightferry.state_dict import cannot_keep_training

# The keys of `runconfig` that a release rejects, or reads in another sense, from then on.
_DROPPED = {
    (2, 0): """experimental_api multireplica num_replicas save_losses save_stream_size service_dir
        show_debug_metrics""",
    (2, 1): "num_act_servers num_wgt_servers use_appliance_data",
    (2, 2): "autogen_policy skip_train_recv_activations",
    (2, 3): "use_cstorch_optimizer_step",
}
_PAIRS = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta1", "eta2"),
    "step_sizes": ("step_size_min", "step_size_max"),
}
_SCHEDULER_KEYS = {
    "steps": "total_iters",
    "decay_steps": "total_iters",
    "values": "learning_rates",
    "boundaries": "milestones",
    "t_max": "T_max",
    "t_0": "T_0",
    "t_mult": "T_mult",
}
# Fields of the model that a trainer's params have under `precision`, by their names there.
_PRECISION = {"mixed_precision": "enabled", "fp16_type": "fp16_type"}


def require_possible(source: Document, release: Release) -> None:
    """Refuse a run that could not go on in this release."""
    if "trainer" in source and release < (2, 3):
        raise cannot_keep_training(
            f"The run's params have a trainer section, which {release} cannot read."
        )
    if release < (2, 0):
        raise cannot_keep_training(f"weightferry writes no optimizer state for {release}.")
    if section(source, "sparsity"):
        raise cannot_keep_training("The run is sparse, and the output would lack its masks.")
    if _mapping(source, "cerebras").get("save_iter_state_path"):
        raise cannot_keep_training(
            "The run keeps the state of its data loader in files of its own."
        )


def upgraded(source: Document, written: Document, release: Release) -> Document:
    """`written` has the model section for the release, and what muP needs of the optimizer.

    A run that began by fine-tuning says to load only some parts of a checkpoint. That is left out,
    or the optimizer would start again.
    """
    params = deepcopy(source)
    model = {k: v for k, v in written["model"].items() if k not in training.TRAINER_FIELDS}
    if release >= (2, 4):
        _drop_unread_data_keys(params)
    if "trainer" in params:
        init = params["trainer"]["init"]
        if callbacks := init.get("callbacks"):
            init["callbacks"] = [each for each in callbacks if "LoadCheckpointStates" not in each]
        init["model"] = model | _move_precision(init, release)
        return params
    level = params["model"].get("precision_opt_level")
    params["model"] = model | training.for_trainer(params["model"], release)
    optimizer, run = _mapping(params, "optimizer"), _mapping(params, "runconfig")
    if scales := _mapping(written, "optimizer").get("adjust_learning_rate"):
        optimizer["adjust_learning_rate"] = _mapping(optimizer, "adjust_learning_rate") | scales
    for key in " ".join(keys for since, keys in _DROPPED.items() if release >= since).split():
        run.pop(key, None)
    for key in ("is_pretrained_checkpoint", "load_checkpoint_states"):
        run.pop(key, None)
    if level is not None:
        run.setdefault("precision_opt_level", level)
    if release >= (2, 1):
        params.pop("csconfig", None)
        params.pop("cerebras", None)
        _to_2_1(optimizer, run)
    if release >= (2, 2) and (accumulates := run.pop("use_cs_grad_accum", None)) is not None:
        for data in (_mapping(params, name) for name in ("train_input", "eval_input")):
            data["micro_batch_size"] = data.get("micro_batch_size", "auto") if accumulates else None
    return params


def _drop_unread_data_keys(node: object) -> None:
    """GPT's HDF5 loaders never read `num_examples`, and from 2.4 on they reject it."""
    if isinstance(node, dict):
        if str(node.get("data_processor")).startswith("GptHDF5"):
            node.pop("num_examples", None)
        node = list(node.values())
    for inner in node if isinstance(node, list) else ():
        _drop_unread_data_keys(inner)


def _move_precision(init: dict[str, Any], release: Release) -> dict[str, Any]:
    """Release 2.3 goes by the model's fields, and later ones by the trainer's `precision`.

    Returns the fields that the model needs.
    """
    model, precision = init["model"], _mapping(init, "precision")
    if "name" in model:  # as it is from 2.4 on
        stated = {"enabled": True} | precision if precision else {}
    else:
        stated = {new: model[old] for old, new in _PRECISION.items() if model.get(old) is not None}
    if release < (2, 4):
        return {old: stated[new] for old, new in _PRECISION.items() if new in stated}
    if stated and "name" not in model:
        init["precision"] = precision | stated
    return {}


def _mapping(document: Document, name: str) -> dict[str, Any]:
    return found if isinstance(found := document.get(name), dict) else {}


def _rename(values: dict[str, Any], old: str, new: str) -> None:
    if old in values:
        values.setdefault(new, values.pop(old))


def _to_2_1(optimizer: dict[str, Any], run: dict[str, Any]) -> None:
    _rename(run, "keep_checkpoint_max", "max_checkpoints")
    _rename(optimizer, "weight_decay_rate", "weight_decay")
    for name, parts in _PAIRS.items():
        if name not in optimizer and all(part in optimizer for part in parts):
            optimizer[name] = [optimizer.pop(part) for part in parts]
    schedulers = optimizer.get("learning_rate")
    for each in schedulers if isinstance(schedulers, list) else [schedulers]:
        if isinstance(each, dict):
            _upgrade_scheduler(each)


def _upgrade_scheduler(scheduler: dict[str, Any]) -> None:
    kind = str(scheduler.get("scheduler")).lower().removesuffix("lr")
    scheduler.pop("alpha", None)  # no scheduler reads it, and from 2.4 on they reject it
    for old, new in _SCHEDULER_KEYS.items():
        if not (old == "decay_steps" and kind == "inverseexponentialtimedecay"):
            _rename(scheduler, old, new)
    if kind != "constant":
        first = "base_lr" if kind == "cyclic" else "initial_learning_rate"
        for old in ("initial_learning_rate", "learning_rate", "base_lr"):
            if old != first:
                _rename(scheduler, old, first)
