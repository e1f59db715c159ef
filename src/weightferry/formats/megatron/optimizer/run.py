"""What Megatron-LM, Megatron-Bridge and NeMo 2 record of a run, in Megatron-LM's terms."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightferry.containers.documents import read_json
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.launch import run_arguments
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import arguments
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.source import run_settings
from weightferry.formats import scalars
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location

_LIGHTNING = "global_step"  # where Megatron has `iteration`
_TRAIN_STATE = "train_state.pt"
_BRIDGE_SECTIONS = "ddp", "optimizer", "rng", "scheduler", "train"
_NEMO_ARGUMENT = re.compile(
    r"extra\['datamodule'\]\.(\w+_batch_size|seq_length)|trainer\.strategy\.(\w+_parallel_size)"
)
_SCALARS = bool, int, float, str, type(None)


class Recorded(NamedTuple):
    """`scheduler` is the state of Megatron's `opt_param_scheduler`, which counts samples."""

    iteration: int | None
    args: Values
    scheduler: Values


def recorded(common: Values, configs: Mapping[str, ConfigFile], folder: Location) -> Recorded:
    if _LIGHTNING in common:
        return _of_nemo(common, configs, folder)
    args, iteration = Values(), common.get("iteration")
    if RUN_CONFIG in configs:
        args |= _of_bridge(configs[RUN_CONFIG].values)
    if ARGS in configs:
        args |= plain(configs[ARGS].values)
    if (folder / _TRAIN_STATE).is_file():
        file = TorchFile.open(folder / _TRAIN_STATE)
        iteration = scalars.count(file, file.content["step"])
        args["consumed_train_samples"] = scalars.count(file, file.content["consumed_train_samples"])
    return Recorded(iteration, args, plain(common.get("opt_param_scheduler")))


def _of_bridge(config: Values) -> Values:
    model, data = config["model"], plain(config.get("dataset"))
    args = run_arguments.of_model_config(plain(model.get("transformer")) | plain(model))
    data.setdefault("seq_length", data.get("sequence_length"))
    args |= {name: data[name] for name in run_arguments.SECTIONS["dataset"] if name in data}
    for section in _BRIDGE_SECTIONS:
        args |= plain(config.get(section))
    return args


def layout(common: Values, weights: StateDict, folder: Location) -> Layout:
    """NeMo's config has the sizes that the model was built with, and not those of its run."""
    if _LIGHTNING not in common:
        return run_settings.layout_of(weights, ReadOptions())
    return arguments.layout(TypedConfig(_of_nemo(common, weights.configs, folder).args, folder))


def has_growing_batches(args: Values) -> bool:
    return bool(args.get("rampup_batch_size") or args.get("step_batch_size_schedule"))


def plain(values: Any) -> Values:
    """Those entries of a dictionary that are scalars, or flat lists or tuples of them."""
    return {
        key: value
        for key, value in (values.items() if isinstance(values, dict) else ())
        if isinstance(key, str) and not key.startswith("_")
        if all(
            isinstance(v, _SCALARS) for v in (value if isinstance(value, list | tuple) else [value])
        )
    }


def _of_nemo(common: Values, configs: Mapping[str, ConfigFile], folder: Location) -> Recorded:
    """NeMo has schedulers of its own, which count steps. Its recipes use the cosine one."""
    model = next(iter(configs.values())).values
    optim, iteration = model.get("optim") or {}, common[_LIGHTNING]
    args = run_arguments.of_model_config(plain(model.get("config"))) | plain(optim.get("config"))
    # The data module saves its state under the name of its class.
    for state in common.values():
        if isinstance(state, dict) and "consumed_samples" in state:
            args["consumed_train_samples"] = state["consumed_samples"]
    for key, value in _arguments_in(folder.parent / "context" / "io.json"):
        if match := _NEMO_ARGUMENT.fullmatch(key):
            args[match[1] or match[2]] = value
        elif key == "trainer.max_steps" and value > 0:
            args["train_iters"] = value
    batch = None if has_growing_batches(args) else args.get("global_batch_size")
    if batch:
        args.setdefault("consumed_train_samples", iteration * batch)

    saved = next(iter(common.get("lr_schedulers") or ()), None)
    if not saved:
        return Recorded(iteration, args, {})
    kind = (optim.get("lr_scheduler") or {}).get("_target_", "unknown").rpartition(".")[2]
    style = "cosine" if kind == "CosineAnnealingScheduler" else f"NeMo's {kind}"
    end = saved.get("max_steps") and saved["max_steps"] - (saved.get("constant_steps") or 0)
    args |= {
        "lr": saved["base_lrs"][0],
        "min_lr": saved.get("min_lr") or 0.0,
        "lr_decay_style": style,
        "lr_warmup_iters": saved.get("warmup_steps") or 0,
        "lr_decay_iters": end,
    }
    scheduler = {"max_lr": args["lr"], "min_lr": args["min_lr"], "lr_decay_style": style}
    if batch and end:
        scheduler |= {
            "lr_warmup_steps": args["lr_warmup_iters"] * batch,
            "lr_decay_steps": end * batch,
            "num_steps": saved["last_epoch"] * batch,
        }
    return Recorded(iteration, args, scheduler)


def _arguments_in(file: Location) -> Iterator[tuple[str, Any]]:
    """The arguments of the trainer and the data module, which only `io.json` has."""
    objects = read_json(file).get("objects", {}) if file.is_file() else {}
    items = (item for each in objects.values() for _, item in each.get("items", ()))
    for item in filter(lambda item: isinstance(item, dict), items):
        # A list, such as the ramp of the batch size, is an object of its own.
        described = objects[item["key"]] if item.get("type") == "ref" else item
        value = described.get("value")
        if "items" in described:
            value = [each.get("value") for _, each in described["items"] if isinstance(each, dict)]
        if value is not None:
            yield from (
                (path.removeprefix("<root>."), value) for path in described.get("paths", ())
            )
