"""Which tokenizer a model ends up with: its own, its base's, or the one that the user names."""

import re
from dataclasses import replace

from weightferry import side_files
from weightferry.dialects.hf.spelling import NEW_TOKENIZER
from weightferry.errors import UsageError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.pipeline.complete import tokenizer_file
from weightferry.proof import tokens
from weightferry.side_files import of_tokenizer
from weightferry.side_files.known import GENERATION
from weightferry.side_files.native_tokenizers import for_transformers
from weightferry.side_files.tokenizer import SPECIAL_IDS, Tokenizer
from weightferry.side_files.tokenizer_config import portable
from weightferry.side_files.vocabularies import data_of
from weightferry.storage import Location
from weightferry.tensors import Tensor

_MODEL = "tokenizer.model"
_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")  # a token in base 64, and its rank


def with_files_of_base(model: Model, files: dict[str, Tensor], findings: Findings) -> Model:
    """Training may have added tokens or a chat template, so the checkpoint's own files win."""
    ours, theirs = of_tokenizer(model.files), of_tokenizer(files)
    others = _others(files) | _others(model.files)
    if not theirs:
        return replace(model, files=others | portable(ours, findings))
    if tokens.first_difference(ours, theirs):
        findings.warn(
            "Kept the checkpoint's own tokenizer, because it differs from that of --base and is "
            "the one that the model was trained with. To take another, name it with --tokenizer."
        )
        return _with_ids(replace(model, files=others | portable(ours, findings)), ours, findings)
    if ours:
        findings.note(
            "Took the tokenizer's files from --base, because they are the originals of the "
            "checkpoint's tokenizer."
        )
    return replace(model, files=others | theirs)


def with_tokenizer(model: Model, place: Location, findings: Findings) -> Model:
    files = files_at(place, model.files, findings)
    return _with_ids(with_files(model, files), files, findings)


def files_at(place: Location, old: dict[str, Tensor], findings: Findings) -> dict[str, Tensor]:
    """The files of the tokenizer that `--tokenizer` names, which will replace those in `old`."""
    if place.is_file():
        files = tokenizer_file.read(place, findings)
    elif not (files := side_files.collect(place, findings, tokenizer_only=True)):
        raise UsageError(
            f"--tokenizer {place} holds no tokenizer. Name the folder with its files, such as "
            "tokenizer.json or tokenizer.model."
        )
    files = portable(_from_makers_file(files, place, findings), findings)
    if gone := sorted(of_tokenizer(old).keys() - files.keys()):
        findings.leave_behind(f"files of the tokenizer that was replaced: {some(gone)}")
    return files


def _from_makers_file(
    files: dict[str, Tensor], place: Location, findings: Findings
) -> dict[str, Tensor]:
    """Meta and Mistral ship files that transformers, Megatron and NeMo cannot load alone."""
    if files.keys() == {"tekken.json"}:
        return for_transformers(files, findings, since_llama_3_1=False)
    if files.keys() == {_MODEL} and _TIKTOKEN.match(data_of(files[_MODEL], _MODEL)):
        raise UsageError(
            f"--tokenizer {place} is a tiktoken table, which has neither the special tokens nor "
            "the rule that splits a text. Name the folder or repository with the model's "
            "tokenizer.json."
        )
    return files


def with_files(model: Model, files: dict[str, Tensor]) -> Model:
    return replace(model, files=swapped(model.files, files))


def swapped(files: dict[str, Tensor], tokenizer: dict[str, Tensor]) -> dict[str, Tensor]:
    """One tokenizer replaces the other whole: a mixture of their files would be neither."""
    return (_others(files) if tokenizer else files) | tokenizer


def special_ids(model: Model, files: dict[str, Tensor]) -> dict[str, object]:
    return Tokenizer(files).special_ids(images=model.architecture.vision is not None)


def _with_ids(model: Model, tokenizer: dict[str, Tensor], findings: Findings) -> Model:
    ids: dict[str, object] = dict.fromkeys(SPECIAL_IDS) | special_ids(model, tokenizer)
    files, stop = dict(model.files), ids["eos_token_id"]
    # A config may list several stop tokens, of which a tokenizer names only one.
    if _has(model.hf_config.get("eos_token_id"), stop):
        del ids["eos_token_id"]
    if GENERATION in files and stop is not None:
        stops = special_ids(model, {GENERATION: files[GENERATION]}).get("eos_token_id", stop)
        if not _has(stops, stop):  # it overrides the config, so generation would never stop
            findings.leave_behind(
                f"{GENERATION}, since its stop tokens lack the tokenizer's end-of-text token, "
                f"{stop}"
            )
            del files[GENERATION]
    return replace(model, files=files, hf_config=model.hf_config | ids | {NEW_TOKENIZER: True})


def _has(ids: object, wanted: object) -> bool:
    return wanted in ids if isinstance(ids, list) else wanted == ids


def _others(files: dict[str, Tensor]) -> dict[str, Tensor]:
    tokenizer = of_tokenizer(files)
    return {name: file for name, file in files.items() if name not in tokenizer}
