"""`--base`: the model that a training run started from."""

from dataclasses import replace
from typing import NamedTuple

from weightferry import formats
from weightferry.errors import RefusedError
from weightferry.formats import side_files
from weightferry.formats.interface import ReadOptions, Source, WriteOptions
from weightferry.formats.sidecar import Sidecar
from weightferry.model import Architecture, Findings, Model
from weightferry.model.comparing import real_differences
from weightferry.model.stated import show
from weightferry.storage import Location

# A run may change these and still be of the same architecture.
_TUNABLE = (
    "max_position_embeddings",
    "tie_word_embeddings",
    "norm_eps",
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "full_attention_layers",
    "num_experts_per_tok",
    "num_nextn_predict_layers",
)
_LAYOUT = ("vocab_size", "rope_interleaved", "zero_centered_norms")


class Base(NamedTuple):
    location: Location
    model: Model  # without weights
    is_hugging_face: bool


def from_config(location: Location, findings: Findings) -> Base | None:
    """A Hugging Face base needs only its config, so it may have been downloaded without weights."""
    from weightferry.formats.hf import config, quantisation, spelling

    folder = location.parent if location.name == config.NAME else location
    if not folder.is_dir() or not (file := folder / config.NAME).is_file():
        return None
    model = formats.named("hf").load().read_config(file, ReadOptions(), findings)
    document = quantisation.without_config(model.hf_config)  # the run's weights have their type
    kept = {key: value for key, value in document.items() if key not in spelling.DTYPE_KEYS}
    files = side_files.collect(folder, findings)
    return Base(folder, replace(model, hf_config=kept, files=files), is_hugging_face=True)


def saved_with(entry: formats.Entry, source: Location, findings: Findings) -> Base | None:
    """verl describes its model only in a Hugging Face folder beside the weights."""
    if entry.package != "megatron":
        return None
    from weightferry.formats.megatron import iterations

    folder = iterations.model_beside(iterations.weights_folder(source))
    return from_config(folder, findings) if folder else None


def lengthens(base: Architecture, source: Source) -> bool:
    """With RoPE, a run declares the length that it trains on, and the model keeps its own."""
    run = source.model.architecture
    is_shorter = run.max_position_embeddings < base.max_position_embeddings
    return is_shorter and run.positions == "rope" and source.format != "hf"


def departures(run: Architecture, base: Architecture, stored: Architecture) -> list[str]:
    """The run's settings that agree neither with the base nor with how its format stores that."""
    from_stored = real_differences(run, stored)
    return [name for name in real_differences(run, base) if name in from_stored]


def put_aside(base: Base, source: Source, findings: Findings) -> Sidecar:
    """What converting the base to the source's format would have recorded."""
    model, architecture = base.model, base.model.architecture
    stored = formats.named(source.format).load().nearest(model, WriteOptions())

    ours = source.model.architecture
    differing = set(departures(ours, architecture, stored))
    lengths = architecture.max_position_embeddings, stored.max_position_embeddings
    base_wins = source.doubtful_length or lengthens(architecture, source)
    if ours.max_position_embeddings not in lengths and not base_wins:
        differing.add("max_position_embeddings")
    contrasts = {
        name: f"{name} is {show(getattr(ours, name))} in the checkpoint and "
        f"{show(getattr(architecture, name))} in the base"
        for name in sorted(differing)
        if name not in _LAYOUT
    }
    if other := [text for name, text in contrasts.items() if name not in _TUNABLE]:
        raise RefusedError(
            f"--base {base.location} is another architecture: {'; '.join(other)}. Name the model "
            "that the run started from, or pass only --tokenizer."
        )
    for text in contrasts.values():
        findings.note(f"{text}. The checkpoint's value is kept.")
    return Sidecar.of(model, stored)
