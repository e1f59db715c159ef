"""The formats, one package for each ecosystem. A package is imported only when it is used."""

from fnmatch import fnmatchcase
from importlib import import_module
from typing import NamedTuple

from weightferry.errors import UsageError, some, suggestion
from weightferry.formats.cerebras import releases
from weightferry.formats.interface import Format
from weightferry.storage import Location


class Entry(NamedTuple):
    name: str
    summary: str
    implementation: str  # module:attribute, within this package
    markers: tuple[str, ...] = ()  # a folder with such an entry, or such a file, is in this format
    other_names: tuple[str, ...] = ()  # of its variants, such as releases

    def load(self) -> Format:
        module, _, attribute = self.implementation.partition(":")
        found: Format = getattr(import_module(f"{__name__}.{module}"), attribute)
        return found.named(self.name)


# In the order of detection: a training run's folder may also hold a config.json.
ENTRIES = (
    Entry(
        "megatron",
        "Megatron torch_dist, which loads at any parallelism. Also reads zarr.",
        "megatron.format:TORCH_DIST",
        (
            "latest_checkpointed_iteration.txt",
            "latest_train_state.pt",
            "iter_[0-9]*",
            "mp_rank_[0-9][0-9]*",
            ".metadata",
            "common.pt",
        ),
    ),
    Entry(
        "megatron-torch",
        "Megatron's file for each rank, with the megatron-core model.",
        "megatron.format:PER_RANK",
    ),
    Entry(
        "megatron-legacy",
        "Megatron's file for each rank, with the legacy model.",
        "megatron.format:LEGACY",
    ),
    Entry(
        "hf",
        "Hugging Face safetensors. Also reads pytorch_model.bin.",
        "hf.format:HUGGING_FACE",
        ("config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json", "adapter_[cm]*"),
    ),
    # After hf, because a hub repository may hold a .nemo beside its safetensors.
    Entry(
        "nemo",
        "A NeMo 2 folder. Also reads NeMo 1 .nemo archives.",
        "nemo.format:NEMO",
        ("context", "weights", "*.nemo", "model_config.yaml"),
    ),
    # After hf, because the Model Zoo's converter writes into the folder of its source.
    Entry(
        "cerebras",
        f"Model Zoo .mdl and params. By release: {releases.OLDEST} to {releases.NEWEST}.",
        "cerebras.format:CEREBRAS",
        ("*.[mM][dD][lL]",),
        releases.NAMES,
    ),
)


def named(name: str) -> Entry:
    entries = {n: e._replace(name=n) for e in ENTRIES for n in (e.name, *e.other_names)}
    if name.lower() not in entries:
        raise UsageError(
            f"There is no format {name!r}.{suggestion(name.lower(), entries)} "
            "`weightferry formats` lists them."
        )
    return entries[name.lower()]


def detect(location: Location) -> Entry:
    names = location.names() if location.is_dir() else [location.name]
    for entry in ENTRIES:
        if any(fnmatchcase(name, marker) for marker in entry.markers for name in names):
            return entry
    holds = f": it holds {some(names, 4) or 'nothing'}" if location.is_dir() else ""
    raise UsageError(
        f"{location} is not a checkpoint in a known format{holds}. Name the checkpoint's own "
        "folder; `weightferry formats` lists the formats."
    )
