"""The formats, one package for each ecosystem. A package is imported only when it is used."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from weightferry.dialects.cerebras import releases
from weightferry.errors import UsageError, WeightferryError, some, suggestion
from weightferry.formats import native, runs, trainers
from weightferry.formats.entry import Entry
from weightferry.formats.folders import folder_of
from weightferry.storage import Location

# The formats that are read and written, in the order of detection.
# A training run's folder may also hold a config.json.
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
            "dist_ckpt",
        ),
        configs=("run_config.yaml",),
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
    trainers.FSDP,
    Entry(
        "hf",
        "Hugging Face safetensors. Also reads pytorch_model.bin.",
        "hf.format:HUGGING_FACE",
        ("config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json", "adapter_[cm]*"),
        configs=("*.json",),
    ),
    # After hf, because a hub repository may hold a .nemo beside its safetensors.
    Entry(
        "nemo",
        "A NeMo 2 folder. Also reads NeMo 1 .nemo archives.",
        "nemo.format:NEMO",
        ("context", "weights", "*.nemo", "model_config.yaml"),
        configs=("model.yaml", "model_config.yaml"),
    ),
    # After hf, because the Model Zoo's converter writes into the folder of its source.
    Entry(
        "cerebras",
        f"Model Zoo .mdl and params. By release: {releases.OLDEST} to {releases.NEWEST}.",
        "cerebras.format:CEREBRAS",
        ("*.[mM][dD][lL]",),
        releases.NAMES,
        configs=("*",),
    ),
)

# The formats that are only read. They are detected first, because they look more closely.
SOURCES = (*native.SOURCES, *trainers.SOURCES)


def named(name: str) -> Entry:
    """The format that `--to` names."""
    if any(name.lower() == entry.name for entry in SOURCES):
        targets = ", ".join(sorted(entry.name for entry in ENTRIES))
        raise UsageError(f"The format {name.lower()} is only read. Those written are {targets}.")
    return _named(name, ENTRIES)


def source_named(name: str) -> Entry:
    """The format that `--from` names."""
    return _named(name, (*ENTRIES, *SOURCES))


def require_read_options(entry: Entry, given: Mapping[str, object]) -> None:
    """Refuse an option that only other formats have as a source."""
    for name, value in given.items():
        if value is not None and name not in entry.reader().read_options:
            takers = (e.name for e in (*ENTRIES, *SOURCES) if name in e.reader().read_options)
            also = " and the folder of a training run" if name == "iteration" else ""
            raise UsageError(
                f"--{name} does not apply to a source in {entry.name}. "
                f"It is for {', '.join(takers)}{also}."
            )


def require_write_options(entry: Entry, given: Iterable[str]) -> None:
    """Refuse an option that only other formats have as a target."""
    for name in given:
        if not hasattr(entry.load(), name):
            takers = ", ".join(other.name for other in ENTRIES if hasattr(other.load(), name))
            raise UsageError(
                f"--{name.replace('_', '-')} does not apply to --to {entry.name}. "
                f"It is for {takers}."
            )


def _named(name: str, among: tuple[Entry, ...]) -> Entry:
    entries = {n: e._replace(name=n) for e in among for n in (e.name, *e.other_names)}
    if name.lower() not in entries:
        raise UsageError(
            f"There is no format {name!r}.{suggestion(name.lower(), entries)} The formats are "
            f"{', '.join(sorted(entry.name for entry in among))}, and {releases.OLDEST} to "
            f"{releases.NEWEST}."
        )
    return entries[name.lower()]


HUB = named("hf")  # the format of a base's config, and the names under which `open` gives weights


def of_config(file: Location) -> Entry:
    name = file.name.lower()
    return next(e for e in ENTRIES if any(fnmatchcase(name, glob) for glob in e.configs))


def of_adapter(location: Location) -> Entry:
    """A PEFT adapter is one whatever else its folder holds."""
    names = location.names() if location.is_dir() else []
    return HUB if any(name.startswith("adapter_model.") for name in names) else detect(location)


def detect(location: Location) -> Entry:
    if location.name == "weights" and (location.parent / "context").is_dir():
        # It is a Megatron checkpoint too, but one without any settings.
        raise UsageError(f"{location} is a part of a NeMo checkpoint. Name {location.parent}.")
    if entry := _marked(location):
        return entry
    holds = f": it holds {some(location.names(), 4) or 'nothing'}" if location.is_dir() else ""
    near = some(_checkpoints_near(location), 3)
    way_out = f"Did you mean {near}?" if near else "Name the checkpoint's own folder."
    raise UsageError(
        f"{location} is not a checkpoint in a known format{holds}. {way_out} "
        "`weightferry formats` lists the formats."
    )


def _marked(location: Location) -> Entry | None:
    names = location.names() if location.is_dir() else [location.name]
    return next((entry for entry in (*SOURCES, *ENTRIES) if entry.claims(location, names)), None)


def _checkpoints_near(location: Location) -> list[Location]:
    """The usual slip is a folder one level too high or too deep."""
    folder = folder_of(location)
    below = [location / name for name in location.names()[:20]] if folder is location else []
    for places in (below, [folder], [folder.parent]):
        with suppress(WeightferryError):  # a neighbour may be damaged, or closed to us
            if found := [place for place in places if place.is_dir() and _is_source(place)]:
                return found
    return []


def _is_source(folder: Location) -> bool:
    return bool(_marked(folder) or runs.steps(folder).whole)
