"""Which files in a destination belong to an earlier checkpoint, so that `--overwrite` takes them.

A file counts only if a framework would load it by that name, or if the checkpoint names it.
Everything else is the user's, and stays. Training steps cannot be made again, so a destination
that holds any is refused.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from weightferry import side_files
from weightferry.containers.documents import MOST_JSON_BYTES, read_json
from weightferry.errors import DamagedError, UsageError, some
from weightferry.side_files import sidecar
from weightferry.storage import Location

# The steps of Megatron, NeMo, Cerebras, the Hugging Face Trainer, DeepSpeed, verl and torchtitan.
_STEP = re.compile(
    r"iter_\d+|checkpoint[-_]\d+(\.mdl)?|last-checkpoint|global_step_?\d+|step[-_]\d+"
    r"|epoch_\d+(_step_\d+)?|.*step=\d+.*"
)
# What only the folder of a single step has at its top.
_PART_OF_A_STEP = re.compile(
    r"mp_rank_\d+.*|.*\.distcp|common\.pt|(optimizer|scheduler)\.(pt|bin)|optimizer_0"
    r"|rng_state(_\d+)?\.pth"
)

_HF_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|consolidated|tf_model|flax_model)(\.safetensors)?"
    r"(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?"
)
_HF_SETTINGS = ("config.json", "adapter_config.json")
_CEREBRAS_WEIGHTS = re.compile(r"model\.mdl|.*_to_cs-[\d.]+\.mdl")
_CEREBRAS_SETTINGS = re.compile(r"params\.yaml|.*_to_cs-[\d.]+\.yaml")
_ALWAYS = (sidecar.NAME, "latest_checkpointed_iteration.txt", "latest_train_state.pt", "model.nemo")

# Within Megatron's `release`, NeMo's `weights` and Trainer's `pytorch_model_fsdp_0`.
_MEGATRON_WEIGHTS = re.compile(r"mp_rank_\d+.*|.*\.distcp|\.metadata|common\.pt")
_MEGATRON_OTHERS = ("metadata.json", "run_config.yaml", "train_state.pt", "tokenizer", sidecar.NAME)
_ZARR_PART = re.compile(r"\.zarray|shard_.*\.pt")
_NEMO_CONTEXT = ("io.json", "model.yaml", "artifacts", "nemo_tokenizer")


def find(folder: Location, new: Collection[str]) -> list[str]:
    """The files of the checkpoint in `folder`, as relative paths, for an output of the files `new`.

    Raises a `UsageError` if the folder holds training steps, or is one.
    """
    if not folder.is_dir():
        return []
    names = folder.names()
    _refuse_training_steps(folder, names)
    entries = [
        *_top_level(folder, names, new),
        *_distributed(folder, "release"),
        *_distributed(folder, "weights"),
        *_distributed(folder, "pytorch_model_fsdp_0"),
        *_nemo_context(folder),
    ]
    return sorted({file for entry in entries for file in _files_under(folder, entry)})


def _refuse_training_steps(folder: Location, names: list[str]) -> None:
    if steps := [name for name in names if _STEP.fullmatch(name)]:
        raise UsageError(
            f"{folder} holds training steps ({some(steps, 3)}), which weightferry never replaces. "
            "Name another destination, or move them away."
        )
    parts = [name for name in names if _PART_OF_A_STEP.fullmatch(name)]
    if "step=" in folder.name and "weights" in names and sidecar.NAME not in names:
        parts.append("weights")  # NeMo's steps differ from its imports only in their names
    if parts:
        raise UsageError(
            f"{folder} is a training step (it holds {some(parts, 3)}), which weightferry never "
            "replaces. Name another destination."
        )


def _top_level(folder: Location, names: list[str], new: Collection[str]) -> list[str]:
    """Names such as config.json and params.yaml are common, so they count only beside weights."""
    found = [name for name in names if _HF_WEIGHTS.fullmatch(name)]
    for index in [name for name in found if name.endswith(".index.json")]:
        found += _shards_named_by(folder / index)
    if any(name.startswith("consolidated") for name in found):
        found.append("params.json")  # Mistral's own config, which vLLM prefers to config.json
    settings = [name for name in _HF_SETTINGS if name in names]
    found += [name for name in settings if found or _describes_a_model(folder / name)]
    if cerebras := [name for name in names if _CEREBRAS_WEIGHTS.fullmatch(name)]:
        found += [*cerebras, *filter(_CEREBRAS_SETTINGS.fullmatch, names)]

    # Two tokenizers must never be mixed, even where no weights are left beside the old one.
    if found or any(map(side_files.is_tokenizer_file, new)):
        found += side_files.names_in(folder)
    found += _ALWAYS
    return [name for name in found if not (folder / name).is_dir()]


def _document(file: Location) -> dict[str, object]:
    """A damaged checkpoint is a usual reason to overwrite, so it is no error here."""
    with suppress(DamagedError):
        if file.is_file():
            return read_json(file, MOST_JSON_BYTES)
    return {}


def _describes_a_model(config: Location) -> bool:
    return not _document(config).keys().isdisjoint({"model_type", "architectures", "peft_type"})


def _shards_named_by(index: Location) -> Iterator[str]:
    places = _document(index).get("weight_map")
    for shard in {str(shard) for shard in places.values()} if isinstance(places, dict) else ():
        # An index is not trusted to name anything but weights beside it.
        if re.fullmatch(r"[^/\0]+\.(safetensors|bin)", shard):
            yield shard


def _distributed(folder: Location, name: str) -> list[str]:
    inner = folder / name
    names = inner.names() if inner.is_dir() else []
    if not any(map(_MEGATRON_WEIGHTS.fullmatch, names)):
        return []
    return [
        f"{name}/{entry}"
        for entry in names
        if _MEGATRON_WEIGHTS.fullmatch(entry)
        or entry in _MEGATRON_OTHERS
        or ((inner / entry).is_dir() and any(map(_ZARR_PART.fullmatch, (inner / entry).names())))
    ]


def _nemo_context(folder: Location) -> list[str]:
    context = folder / "context"
    if not (context.is_dir() and {"io.json", "model.yaml"} & set(context.names())):
        return []
    return [f"context/{name}" for name in _NEMO_CONTEXT]


def _files_under(folder: Location, entry: str) -> Iterator[str]:
    """A link counts as a file, so that nothing outside the destination is ever reached."""
    place, reached = folder, []
    for part in entry.split("/"):
        place = place / part
        reached.append(part)
        if place.is_link():
            yield "/".join(reached)
            return
    if place.is_dir():
        for name in place.names():
            yield from _files_under(folder, f"{entry}/{name}")
    elif place.is_file():
        yield entry
