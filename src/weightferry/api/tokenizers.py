"""Which tokenizer a model ends up with: its own, its base's, or the one that the user names."""

from dataclasses import replace

from weightferry.errors import UsageError, some
from weightferry.formats import side_files
from weightferry.formats.side_files import is_tokenizer_file
from weightferry.formats.tokenizer import SPECIAL_IDS, Tokenizer
from weightferry.model import Findings, Model
from weightferry.proof import tokens
from weightferry.proof.tokens import GENERATION
from weightferry.storage import Location
from weightferry.tensors import Tensor


def with_files_of_base(model: Model, base: Location, findings: Findings) -> Model:
    """Training may have added tokens or a chat template, so the checkpoint's own files win."""
    files = side_files.collect(base)
    ours, theirs = _of_tokenizer(model.files), _of_tokenizer(files)
    others = _others(files) | _others(model.files)
    first, second = (replace(model, files=side, hf_config={}) for side in (ours, theirs))
    if contrasts := tokens.differences(first, second, notes=[]):
        findings.note(
            f"Kept the checkpoint's own tokenizer (A), not the base's (B). {contrasts[0]} "
            "--tokenizer chooses another."
        )
        return _with_ids(replace(model, files=others | ours), ours, findings)
    return replace(model, files=others | (theirs or ours))  # the same one, as its authors saved it


def with_tokenizer(model: Model, folder: Location, findings: Findings) -> Model:
    names_a_file = folder.is_file() and is_tokenizer_file(folder.name)
    if not (
        files := side_files.collect(folder.parent if names_a_file else folder, tokenizer_only=True)
    ):
        raise UsageError(
            f"--tokenizer {folder} holds no tokenizer. Name the folder with its files, such as "
            "tokenizer.json or tokenizer.model."
        )
    if gone := sorted(_of_tokenizer(model.files).keys() - files.keys()):
        findings.leave_behind(f"files of the tokenizer that was replaced: {some(gone)}")
    return _with_ids(with_files(model, files), files, findings)


def with_files(model: Model, files: dict[str, Tensor]) -> Model:
    """One tokenizer replaces the other whole: a mixture of their files would be neither."""
    return replace(
        model, files=(_others(model.files) if _of_tokenizer(files) else model.files) | files
    )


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
                f"{GENERATION}, which does not stop at the tokenizer's eos, {stop}"
            )
            del files[GENERATION]
    return replace(model, files=files, hf_config=model.hf_config | ids)


def _has(ids: object, wanted: object) -> bool:
    return wanted in ids if isinstance(ids, list) else wanted == ids


def _of_tokenizer(files: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: file for name, file in files.items() if is_tokenizer_file(name)}


def _others(files: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: file for name, file in files.items() if not is_tokenizer_file(name)}
