"""Which tokenizer a model ends up with: its own, its base's, or the one that the user names."""

import re
from dataclasses import replace

from weightferry import side_files
from weightferry.containers.documents import Document, read_json
from weightferry.dialects.hf.spelling import NEW_TOKENIZER
from weightferry.errors import UsageError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.pipeline.complete import tokenizer_file
from weightferry.proof import tokens
from weightferry.side_files import of_tokenizer
from weightferry.side_files.damage import require_whole
from weightferry.side_files.known import GENERATION, SENTENCEPIECE, is_vocabulary
from weightferry.side_files.native_tokenizers import for_transformers
from weightferry.side_files.tokenizer import SPECIAL_IDS, Tokenizer
from weightferry.side_files.tokenizer_config import (
    beside_its_config,
    for_model,
    portable,
    without_class,
)
from weightferry.side_files.vocabularies import data_of
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor

_MODEL, _CONFIG = "tokenizer.model", "config.json"
_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")  # a token in base 64, and its rank


def with_other_files_of(base: Model, model: Model) -> Model:
    """Adds the side files that the model lacks, other than a tokenizer's."""
    return replace(model, files=_others(base.files) | model.files)


def with_tokenizer_of_base(
    model: Model, own_config: Document, base: Model, findings: Findings
) -> Model:
    """Training may have added tokens or a chat template, so the checkpoint's own files win.

    `own_config` is the model's config as it was before the base's was put into it.
    """
    ours, theirs = of_tokenizer(model.files), of_tokenizer(base.files)
    others = _others(model.files)
    if theirs and not (ours and _was_changed(model, base)):
        if ours:
            findings.note(
                "Took the tokenizer's files from --base, because the checkpoint has no tokenizer "
                "that differs from that one."
            )
        model = replace(model, files=others | beside_its_config(theirs, findings, base.hf_config))
        needs_config = theirs.keys() == {_MODEL} and not base.hf_config.get("tokenizer_class")
        return _as_new(model) if needs_config else model
    model = replace(model, files=others | portable(ours, findings, own_config))
    if not theirs:
        return _as_new(model) if ours else model
    findings.warn(
        "Kept the checkpoint's own tokenizer, because it differs from that of --base and is "
        "the one that the model was trained with. To take another, name it with --tokenizer."
    )
    return _with_ids(model, ours, findings)


def _was_changed(model: Model, base: Model) -> bool:
    ours, theirs = of_tokenizer(model.files), of_tokenizer(base.files)
    if tokens.first_difference(ours, theirs):
        return True
    # A bare vocabulary does not say whether the base's added tokens were in use, but the rows do.
    rows: int = model.architecture.vocab_size
    is_smaller: bool = rows < base.architecture.vocab_size
    return is_smaller and (Tokenizer(ours).size or 0) <= rows < (Tokenizer(theirs).size or 0)


def with_tokenizer(model: Model, place: Location, findings: Findings) -> Model:
    files = _files_at(place, model.files, findings)
    return _with_ids(with_files(model, files), files, findings)


def by_name(state: StateDict, place: Location, findings: Findings) -> StateDict:
    """As `with_tokenizer`, for a model of no known family."""
    files, configs = _files_at(place, state.files, findings), dict(state.configs)
    if config := configs.get(_CONFIG):
        files = for_model(files, str(config.values.get("model_type")), findings)
        if (values := without_class(config.values)) != config.values:
            configs[_CONFIG] = ConfigFile(values)
    return replace(state, files=_swapped(state.files, files), configs=configs)


def _files_at(place: Location, old: dict[str, Tensor], findings: Findings) -> dict[str, Tensor]:
    """The files of the tokenizer that `--tokenizer` names, which will replace those in `old`."""
    if place.is_file():
        files = tokenizer_file.read(place, findings)
    elif not (files := side_files.collect(place, findings, tokenizer_only=True)):
        raise UsageError(
            f"--tokenizer {place} holds no tokenizer. Name the folder with its files, such as "
            "tokenizer.json or tokenizer.model."
        )
    config = _config_beside(place, files)
    files = portable(_from_makers_file(files, place, findings), findings, config)
    files = _with_usable_vocabulary(files, place)
    if gone := sorted(of_tokenizer(old).keys() - files.keys()):
        findings.leave_behind(f"files of the tokenizer that was replaced: {some(gone)}")
    return files


def _config_beside(place: Location, files: dict[str, Tensor]) -> Document:
    """The config.json of the model whose folder was named. It may choose the tokenizer's class."""
    file = place / _CONFIG
    needs_class = not Tokenizer(files).config.get("tokenizer_class")
    return read_json(file) if needs_class and place.is_dir() and file.is_file() else {}


def _with_usable_vocabulary(files: dict[str, Tensor], place: Location) -> dict[str, Tensor]:
    """Only a class knows these files by their names, and how to split a text with them."""
    config, names = Tokenizer(files).config, list(filter(is_vocabulary, files))
    if config.get("tokenizer_class") or config.get("auto_map") or names in ([], [_MODEL]):
        return files
    if "tekken.json" in names:
        return files
    if len(names) == 1 and SENTENCEPIECE.fullmatch(names[0]):
        return {_MODEL if name == names[0] else name: file for name, file in files.items()}
    require_whole(files)  # a damaged file is the likelier reason that no class was found
    raise UsageError(
        f"--tokenizer {place} has {some(names)}, but nothing that says how to split a text with "
        "it. Name a folder that also has the tokenizer.json, or a tokenizer_config.json with a "
        "tokenizer_class."
    )


def _from_makers_file(
    files: dict[str, Tensor], place: Location, findings: Findings
) -> dict[str, Tensor]:
    """Meta and Mistral ship files that transformers, Megatron and NeMo cannot load alone."""
    if "tekken.json" in files:
        return for_transformers(files, findings, since_llama_3_1=False)
    if files.keys() == {_MODEL} and _TIKTOKEN.match(data_of(files[_MODEL], _MODEL)):
        raise UsageError(
            f"--tokenizer {place} is a tiktoken table, which has neither the special tokens nor "
            "the rule that splits a text. Name the folder or repository with the model's "
            "tokenizer.json."
        )
    return files


def with_files(model: Model, files: dict[str, Tensor]) -> Model:
    return replace(model, files=_swapped(model.files, files))


def _swapped(files: dict[str, Tensor], tokenizer: dict[str, Tensor]) -> dict[str, Tensor]:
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
    return _as_new(replace(model, files=files, hf_config=model.hf_config | ids))


def _as_new(model: Model) -> Model:
    """For a model whose tokenizer is not the one that its config came with."""
    return replace(model, hf_config=without_class(model.hf_config) | {NEW_TOKENIZER: True})


def _has(ids: object, wanted: object) -> bool:
    return wanted in ids if isinstance(ids, list) else wanted == ids


def _others(files: dict[str, Tensor]) -> dict[str, Tensor]:
    tokenizer = of_tokenizer(files)
    return {name: file for name, file in files.items() if name not in tokenizer}
