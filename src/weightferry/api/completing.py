"""Adds what a format did not keep, from weightferry.json, `--base` or `--tokenizer`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from weightferry.api import base_model, tokenizers, vocabulary
from weightferry.api.base_model import Base
from weightferry.formats import sidecar
from weightferry.formats.interface import Source
from weightferry.formats.sidecar import Sidecar
from weightferry.formats.tokenizer import Tokenizer
from weightferry.model import Findings, Model
from weightferry.model.comparing import real_differences
from weightferry.model.restating import BIASES, losses, restate
from weightferry.model.stated import show
from weightferry.plan import Check
from weightferry.storage import Location
from weightferry.tensors import Zeros


class Completed(NamedTuple):
    model: Model
    stand_ins: dict[str, Any]  # what the format itself holds for each setting that it lost


def complete(
    source: Source,
    findings: Findings,
    *,
    corrected: Collection[str],
    base: Base | None,
    tokenizer: Location | None,
    vocab_size: int | None,
) -> Completed:
    model, written_size, stand_ins = source.model, None, {}
    original = base.model if base else None
    if memory := sidecar.read(source.folder):
        model = _recall(model, memory, source.folder / sidecar.NAME, corrected, findings)
        written_size = memory.vocab_size_within(model.architecture.vocab_size)
        stored = source.model.architecture
        stand_ins = {name: getattr(stored, name) for name in losses(model.architecture, stored)}
    if base:
        put_aside = base_model.put_aside(base, source, findings)
        # Training has moved the biases that a target made us add.
        model = _recall(model, put_aside, base.location, {*corrected, *BIASES}, findings)
        model = tokenizers.with_files_of_base(model, base.model.files, findings)
    _object_to_untrained_chunks(source, model, findings)
    if not memory and "max_position_embeddings" not in corrected:
        model = _with_length(model, source, original, corrected, findings)

    padding = source.padding
    if tokenizer:
        if padding:  # the rows of the tokenizer that it replaces were real too
            own = Tokenizer(source.model.files).size or 0
            padding = padding._replace(at_least=max(padding.at_least, own))
        model = tokenizers.with_tokenizer(model, tokenizer, findings)
    elif not model.hf_config:
        model = replace(model, hf_config=tokenizers.special_ids(model, model.files))

    size = vocabulary.true_size(
        model,
        padding,
        findings,
        asked=vocab_size,
        written=written_size,
        base=original.architecture.vocab_size if original else None,
        tokenizer_is_new=bool(tokenizer or base),
    )
    unpadded = msgspec.structs.replace(model.architecture, vocab_size=size)
    return Completed(restate(model, unpadded, findings), stand_ins)


def _recall(
    model: Model, memory: Sidecar, where: Location, keep: Collection[str], findings: Findings
) -> Model:
    current = model.architecture
    original = memory.original(current, where, keep={"vocab_size", *keep})
    for name in real_differences(current, original):
        findings.note(
            f"Restored {name} = {show(getattr(original, name))} from {where}.", about=name
        )
    restored = restate(model, original, Findings())
    for weight, tensor in model.weights.items():
        if weight not in restored.weights:
            complaint = (
                f"{weight} was added as zeros, according to {where}, but has changed. "
                "To keep it, delete that file and pass --base."
            )
            findings.checks.append(Check(tensor, Zeros(tensor.shape, tensor.dtype), complaint))
    return replace(
        restored,
        family=memory.family or model.family,  # NeMo names only the nearest
        hf_config=model.hf_config | memory.hf_config,
    )


def _object_to_untrained_chunks(source: Source, restored: Model, findings: Findings) -> None:
    limit = restored.architecture.plain_attention_length
    trained_without = source.model.architecture.plain_attention_length is None
    if limit and trained_without and source.trained_length > limit:
        findings.object_to(
            "attention_chunk_size",
            f"The run trained on {source.trained_length:,} tokens without the original model's "
            f"attention chunks and temperature, which change it beyond {limit:,}. To export what "
            "was trained, pass --set attention_chunk_size=null --set attn_temperature_floor=null.",
        )


def _with_length(
    model: Model, source: Source, base: Model | None, corrected: Collection[str], findings: Findings
) -> Model:
    ours, doubt = model.architecture, source.doubtful_length
    if base is None:
        if doubt:
            findings.note(
                f"max_position_embeddings is {ours.max_position_embeddings:,}, {doubt.origin}"
                ", which need not be the original model's. --base or "
                "--set max_position_embeddings=N corrects it."
            )
        return model
    theirs = base.architecture
    if not doubt and not base_model.lengthens(theirs, source):
        return model
    length = max(theirs.max_position_embeddings, doubt.trained if doubt else 0)
    longer = msgspec.structs.replace(ours, max_position_embeddings=length)
    # A window that could not act within the run's length may act within the base's.
    window = ("sliding_window", "full_attention_layers")
    if not set(window) & {*corrected, *real_differences(ours, theirs)}:
        longer = msgspec.structs.replace(longer, **{n: getattr(theirs, n) for n in window})
    return replace(model, architecture=longer)
