"""Adds what a format did not keep, from weightferry.json, `--base` or `--tokenizer`."""

from collections.abc import Collection
from dataclasses import replace

import msgspec

from weightferry.api import vocabulary
from weightferry.api.base_model import read_base
from weightferry.errors import UsageError
from weightferry.formats import side_files, sidecar
from weightferry.formats.interface import Source
from weightferry.formats.sidecar import Sidecar
from weightferry.formats.tokenizer import SPECIAL_IDS, Tokenizer
from weightferry.model import Findings, Model
from weightferry.model.comparing import real_differences
from weightferry.model.restating import BIASES, restate
from weightferry.model.stated import show
from weightferry.plan import Check
from weightferry.storage import Location
from weightferry.tensors import Tensor, Zeros


def complete(
    source: Source,
    findings: Findings,
    *,
    corrected: Collection[str],
    base: Location | None,
    tokenizer: Location | None,
    vocab_size: int | None,
) -> Model:
    model, written_size, base_size = source.model, None, None
    if memory := sidecar.read(source.folder):
        model = _recall(model, memory, source.folder / sidecar.NAME, corrected, findings)
        written_size = memory.vocab_size_within(model.architecture.vocab_size)
    if base:
        memory, base_size = read_base(base, source, findings)
        # Training has moved the biases that a target made us add.
        model = _recall(model, memory, base, {*corrected, *BIASES}, findings)
        model = with_files(model, side_files.collect(base))
    if tokenizer:
        model = _with_tokenizer(model, tokenizer)
    elif not model.hf_config:
        model = replace(model, hf_config=_special_ids(model, model.files))

    size = vocabulary.true_size(
        model,
        source.padding,
        findings,
        asked=vocab_size,
        written=written_size,
        base=base_size,
        tokenizer_is_new=bool(tokenizer or base),
    )
    return restate(model, msgspec.structs.replace(model.architecture, vocab_size=size), findings)


def _recall(
    model: Model, memory: Sidecar, where: Location, keep: Collection[str], findings: Findings
) -> Model:
    current = model.architecture
    original = memory.original(current, where, keep={"vocab_size", *keep})
    for name in real_differences(current, original):
        findings.note(f"Restored {name} = {show(getattr(original, name))} from {where}.")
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
        family=model.family or memory.family,
        hf_config=model.hf_config | memory.hf_config,
    )


def _with_tokenizer(model: Model, folder: Location) -> Model:
    files = side_files.collect(folder, tokenizer_only=True)
    if folder.is_file() and side_files.is_tokenizer_file(folder.name):
        files = side_files.collect(folder.parent, tokenizer_only=True)
    if not files:
        raise UsageError(
            f"--tokenizer {folder} holds no tokenizer. Name the folder with its files, such as "
            "tokenizer.json or tokenizer.model."
        )
    ids: dict[str, object] = dict.fromkeys(SPECIAL_IDS) | _special_ids(model, files)
    # A config may list several stop tokens, of which a tokenizer names only one.
    if (
        isinstance(stops := model.hf_config.get("eos_token_id"), list)
        and ids["eos_token_id"] in stops
    ):
        del ids["eos_token_id"]
    return replace(with_files(model, files), hf_config=model.hf_config | ids)


def _special_ids(model: Model, files: dict[str, Tensor]) -> dict[str, object]:
    return Tokenizer(files).special_ids(images=model.architecture.vision is not None)


def with_files(model: Model, files: dict[str, Tensor]) -> Model:
    """One tokenizer replaces the other whole: a mixture of their files would be neither."""
    kept = model.files
    if any(map(side_files.is_tokenizer_file, files)):
        kept = {name: file for name, file in kept.items() if not side_files.is_tokenizer_file(name)}
    return replace(model, files=kept | files)
