"""The second stage: adds what the format did not keep.

That comes from weightferry.json, from `--base` and from `--tokenizer`.
"""

from collections.abc import Collection
from dataclasses import replace

from weightferry.errors import show
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.architecture import BIASES
from weightferry.model.compare import real_differences
from weightferry.model.edits import losses, with_architecture
from weightferry.pipeline.complete import added_tokens, base_model, tokenizers, vocabulary
from weightferry.pipeline.input import Input
from weightferry.plan import Check
from weightferry.side_files import of_tokenizer, sidecar
from weightferry.side_files.sidecar import Sidecar
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.storage import Location
from weightferry.tensors import Zeros


def complete(found: Input) -> Input:
    """Restores the settings, then settles the context length, the tokenizer and the vocabulary."""
    request, findings, folder = found.request, found.findings, found.source.folder
    if (as_read := found.as_read) is None:
        return _with_tokenizer_files(found, request.tokenizer) if request.tokenizer else found
    base, corrected = request.base, request.corrections.features
    model, stored = as_read, as_read.architecture
    written_size, stored_features = None, {}
    if (record := folder and sidecar.read(folder)) and folder:
        model = _restore(model, record, folder / sidecar.NAME, corrected, findings)
        written_size = record.vocab_size_within(model.architecture.vocab_size)
        lost = losses(model.architecture, stored)
        stored_features = {name: getattr(stored, name) for name in lost}
    if base:
        own_config = model.hf_config
        of_base = base_model.as_sidecar(base, as_read, found.source.dialect, findings)
        # Training has moved the biases that a target made us add.
        model = _restore(model, of_base, base.location, {*corrected, *BIASES}, findings)
        model = base_model.with_trained_keys(model, as_read)
        model = tokenizers.with_other_files_of(base.model, model)
        if not request.tokenizer:
            model = tokenizers.with_tokenizer_of_base(model, own_config, base.model, findings)
    _object_to_untrained_chunks(as_read, model, findings)
    if not record and "max_position_embeddings" not in corrected:
        model = _with_length(model, as_read, base and base.model, corrected, findings)

    padding = as_read.run.padding
    if request.tokenizer:
        if padding:  # the rows of the tokenizer that it replaces were real too
            own = Tokenizer(as_read.files).size or 0
            padding = padding._replace(at_least=max(padding.at_least, own))
        model = tokenizers.with_tokenizer(model, request.tokenizer, findings)
    elif not model.has_hf_config and model.hf_config.keys().isdisjoint(
        ("bos_token_id", "eos_token_id")
    ):
        ids = tokenizers.special_ids(model, model.files)
        model = replace(model, hf_config=ids | model.hf_config)

    added_tokens.require_known(model, findings)
    # A base's tokenizer fits any model with the base's rows, even if a token of it has none.
    lacks_rows = base and base.model.architecture.vocab_size > model.architecture.vocab_size
    size = vocabulary.true_size(
        model,
        padding,
        findings,
        asked=request.vocab_size,
        written=written_size,
        base=base.model.architecture.vocab_size if base else None,
        tokenizer_is_new=bool(
            request.tokenizer or (lacks_rows and not of_tokenizer(as_read.files))
        ),
    )
    model = with_architecture(model, model.architecture.replace(vocab_size=size), findings)
    return replace(found, known_model=model, stored_features=stored_features)


def _with_tokenizer_files(found: Input, place: Location) -> Input:
    """Without a family nothing says which tensor is the embedding, so only the files change."""
    state = tokenizers.by_name(found.source.state, place, found.findings)
    return replace(found, source=replace(found.source, state=state))


def _restore(
    model: Model, record: Sidecar, where: Location, keep: Collection[str], findings: Findings
) -> Model:
    """Gives each feature its recorded original value, except for the features in `keep`."""
    current = model.architecture
    original = record.original(current, where, keep={"vocab_size", *keep})
    for name in real_differences(current, original):
        findings.note(
            f"Restored {name} = {show(getattr(original, name))} from {where}.", about=name
        )
    restored = with_architecture(model, original, Findings())
    for weight, tensor in model.weights.items():
        if weight not in restored.weights:
            complaint = (
                f"{weight} was added as zeros, according to {where}, but has changed. "
                "To keep it, delete that file and pass --base."
            )
            findings.checks.append(Check(tensor, Zeros(tensor.shape, tensor.dtype), complaint))
    return replace(
        restored,
        family=record.family or model.family,  # NeMo names only the nearest
        hf_config=model.hf_config | record.hf_config,
    )


def _object_to_untrained_chunks(as_read: Model, restored: Model, findings: Findings) -> None:
    limit = restored.architecture.plain_attention_length
    trained_without = as_read.architecture.plain_attention_length is None
    if limit and trained_without and as_read.run.trained_length > limit:
        findings.object_to(
            "attention_chunk_size",
            f"The run trained on {as_read.run.trained_length:,} tokens without the original "
            f"model's attention chunks and temperature, which change it beyond {limit:,}. To "
            "export what was trained, pass --set attention_chunk_size=null --set "
            "attn_temperature_floor=null.",
        )


def _with_length(
    model: Model, as_read: Model, base: Model | None, corrected: Collection[str], findings: Findings
) -> Model:
    """A run may record only the length that it trained on. The base's context length then wins."""
    ours, uncertain = model.architecture, as_read.run.uncertain_length
    if base is None:
        if uncertain:
            findings.warn(
                "The checkpoint does not record the model's context length reliably, so "
                f"max_position_embeddings is taken to be {ours.max_position_embeddings:,}, "
                f"{uncertain.origin}. If the original model has another, pass --base or --set "
                "max_position_embeddings=N."
            )
        return model
    theirs = base.architecture
    if not uncertain and not base_model.lengthens(theirs, as_read):
        return model
    length = max(theirs.max_position_embeddings, uncertain.trained if uncertain else 0)
    longer = ours.replace(max_position_embeddings=length)
    # A window that could not act within the run's length may act within the base's.
    window = ("sliding_window", "full_attention_layers")
    if not set(window) & {*corrected, *real_differences(ours, theirs)}:
        longer = longer.replace(**{n: getattr(theirs, n) for n in window})
    return replace(model, architecture=longer)
