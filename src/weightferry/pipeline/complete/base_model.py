"""`--base`: the model that a training run started from."""

from dataclasses import replace

from weightferry import codecs
from weightferry.containers.documents import Document
from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.errors import RefusedError, show
from weightferry.findings import Findings
from weightferry.formats.interface import SourceFormat
from weightferry.model import Architecture, Model
from weightferry.model.compare import real_differences
from weightferry.model.edits import losses
from weightferry.pipeline.input import Base
from weightferry.side_files.sidecar import Sidecar
from weightferry.side_files.tokenizer import SPECIAL_IDS
from weightferry.storage import Location

# A run may change these and still be of the same architecture.
_TUNABLE = (
    "max_position_embeddings",
    "tie_word_embeddings",
    "norm_eps",
    "post_norm_eps",
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "full_attention_layers",
    "num_experts_per_tok",
    "num_nextn_predict_layers",
    *("has_head", "num_labels", "score_bias", "score_each_token"),  # a reward model or a critic
)
_CHOSEN_BY_A_RUN = (*SPECIAL_IDS, "id2label", "label2id", "problem_type")
_LAYOUT = ("vocab_size", "rope_interleaved", "zero_centered_norms")


def from_config(reader: SourceFormat, location: Location, findings: Findings) -> Base | None:
    """A Hugging Face base needs only its config, so it may have been downloaded without weights."""
    if not (source := reader.read_without_weights(location, findings)) or not source.folder:
        return None
    model = source.dialect.read_config(source.state, ReadOptions(), findings)
    document = codecs.without_config(model.hf_config)  # the run's weights have a type of their own
    kept = {key: value for key, value in document.items() if key not in ("dtype", "torch_dtype")}
    return Base(source.folder, replace(model, hf_config=kept), from_config=True)


def exported_config(model: Model) -> Document:
    """For a source that has Hugging Face's names and no config. Empty if no family fits."""
    from weightferry.dialects.hf import config

    try:
        family, held = config.choose_family(model, None)
    except RefusedError:
        return {}
    if losses(model.architecture, held):
        return {}
    return config.write(replace(model, architecture=held), family)


def with_trained_keys(model: Model, as_read: Model) -> Model:
    """A run that saved a config of its own may have chosen token ids and labels there."""
    own = as_read.hf_config if as_read.has_hf_config else {}
    chosen = {key: own[key] for key in _CHOSEN_BY_A_RUN if own.get(key) is not None}
    return replace(model, hf_config=model.hf_config | chosen)


def lengthens(base: Architecture, as_read: Model) -> bool:
    """With RoPE, a run declares the length that it trains on, and the model keeps its own."""
    run = as_read.architecture
    is_shorter = run.max_position_embeddings < base.max_position_embeddings
    return is_shorter and run.positions == "rope" and not as_read.has_hf_config


def departures(run: Architecture, base: Architecture, stored: Architecture) -> list[str]:
    """The run's settings that agree neither with the base nor with how its format stores that."""
    from_stored = real_differences(run, stored)
    return [name for name in real_differences(run, base) if name in from_stored]


def as_sidecar(base: Base, as_read: Model, dialect: Dialect, findings: Findings) -> Sidecar:
    """What converting the base to the source's format would have recorded."""
    model, architecture = base.model, base.model.architecture
    stored = dialect.nearest(model)

    ours = as_read.architecture
    differing = set(departures(ours, architecture, stored))
    lengths = architecture.max_position_embeddings, stored.max_position_embeddings
    base_wins = as_read.run.uncertain_length or lengthens(architecture, as_read)
    if ours.max_position_embeddings not in lengths and not base_wins:
        differing.add("max_position_embeddings")
    contrasts = {
        name: f"{name} is {show(getattr(ours, name))} in the checkpoint and "
        f"{show(getattr(architecture, name))} in the base"
        for name in sorted(differing)
        if name not in _LAYOUT
    }
    tunable = {*_TUNABLE, *as_read.run.changed_features}
    if other := [text for name, text in contrasts.items() if name not in tunable]:
        raise RefusedError(
            f"--base {base.location} is another architecture: {'; '.join(other)}. Name the model "
            "that the run started from, or pass only --tokenizer."
        )
    for text in contrasts.values():
        findings.warn(f"{text}. The checkpoint's value is kept.")
    return Sidecar.of(model, stored)
