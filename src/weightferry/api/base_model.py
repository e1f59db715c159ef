"""`--base`: the Hugging Face model that a training run started from."""

from weightferry import formats
from weightferry.errors import RefusedError, UsageError
from weightferry.formats.interface import Source, WriteOptions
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


def described(base: Location, findings: Findings) -> Model:
    """From its config alone, so without weights."""
    from weightferry.formats.hf import config, quantisation, spelling

    if not (file := base / config.NAME).is_file():
        raise UsageError(f"--base {base} has no {config.NAME}. Name a Hugging Face model.")
    document = quantisation.without_config(config.load(file))  # the run's weights have their type
    family, architecture = config.read(document, file, findings)
    kept = {key: value for key, value in document.items() if key not in spelling.DTYPE_KEYS}
    return Model(architecture, {}, family=family.model_type, hf_config=kept)


def departures(run: Architecture, base: Architecture, stored: Architecture) -> list[str]:
    """The run's settings that agree neither with the base nor with how its format stores that."""
    from_stored = real_differences(run, stored)
    return [name for name in real_differences(run, base) if name in from_stored]


def put_aside(model: Model, base: Location, source: Source, findings: Findings) -> Sidecar:
    """What converting the base's `model` to the source's format would have recorded."""
    architecture = model.architecture
    stored = formats.named(source.format).load().nearest(model, WriteOptions())

    ours = source.model.architecture
    differing = set(departures(ours, architecture, stored))
    lengths = architecture.max_position_embeddings, stored.max_position_embeddings
    if ours.max_position_embeddings not in lengths and not source.doubtful_length:
        differing.add("max_position_embeddings")
    contrasts = {
        name: f"{name} is {show(getattr(ours, name))} in the checkpoint and "
        f"{show(getattr(architecture, name))} in the base"
        for name in sorted(differing)
        if name not in _LAYOUT
    }
    if other := [text for name, text in contrasts.items() if name not in _TUNABLE]:
        raise RefusedError(
            f"--base {base} is another architecture: {'; '.join(other)}. Name the model that the "
            "run started from, or pass only --tokenizer."
        )
    for text in contrasts.values():
        findings.note(f"{text}. The checkpoint's value is kept.")
    return Sidecar.of(model, stored)
