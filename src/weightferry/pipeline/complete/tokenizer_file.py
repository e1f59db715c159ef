"""`--tokenizer FILE`: the tokenizer that one file holds, whatever lies beside it."""

from weightferry import side_files
from weightferry.errors import DamagedError, UsageError
from weightferry.findings import Findings
from weightferry.side_files import known
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.storage import Location
from weightferry.tensors import Stored, Tensor

_READABLE = ("tokenizer.json", "vocab.json", "tokenizer.model")  # in the order that they win
# A table of tokens needs its merges. These are the ends of their names, Megatron's included.
_PAIRS = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}


def read(file: Location, findings: Findings) -> dict[str, Tensor]:
    """The files of the tokenizer, under the names that frameworks load."""
    file = _table_of(file)
    if known.is_tokenizer_file(file.name) and not known.is_vocabulary(file.name):
        return side_files.collect(file.parent, findings, tokenizer_only=True)  # only its settings

    file.refuse_lfs_pointer()
    name = _usual_name(file)
    chosen: dict[str, Tensor] = {name: Stored.bytes_of(file)}
    if name == "vocab.json":
        chosen |= _merges_of(file, findings)
    if name != file.name:
        return chosen  # the settings in its folder are those of a file with the usual name
    return _with_neighbours(chosen, side_files.collect(file.parent, findings, tokenizer_only=True))


def _with_neighbours(chosen: dict[str, Tensor], folder: dict[str, Tensor]) -> dict[str, Tensor]:
    """A folder's settings and chat template belong to the vocabulary that it would load."""
    ours = Tokenizer(chosen).vocabulary
    rivals = [name for name in _READABLE if name in folder and name not in chosen]
    winner = next((name for name in _READABLE if name in folder), None)
    left_out = set()
    for rival in rivals:
        theirs = Tokenizer({rival: folder[rival]}).vocabulary
        if rival == winner and not (ours and ours.is_part_of(theirs)):
            return chosen
        if rival == winner or not theirs.is_part_of(ours):
            left_out |= {rival, _PAIRS.get(rival)}
    return {name: file for name, file in folder.items() if name not in left_out} | chosen


def _usual_name(file: Location) -> str:
    if file.name in _READABLE:
        return file.name
    is_json = file.name.lower().endswith(".json")
    for name in _READABLE[:2] if is_json else _READABLE[2:]:
        try:
            if Tokenizer({name: Stored.bytes_of(file)}).size:
                # Other classes have other names for a SentencePiece model, as T5's spiece.model.
                return file.name if known.is_vocabulary(file.name) and not is_json else name
        except DamagedError:
            continue
    if known.is_vocabulary(file.name):
        return file.name
    raise UsageError(
        f"--tokenizer {file} holds no tokenizer. Name a tokenizer.json, a SentencePiece model, a "
        "vocab.json, or the folder with a tokenizer's files."
    )


def _table_of(file: Location) -> Location:
    for table, merges in _PAIRS.items():
        if file.name.endswith(merges):
            found = file.parent / (file.name.removesuffix(merges) + table)
            return found if found.is_file() else file
    return file


def _merges_of(file: Location, findings: Findings) -> dict[str, Tensor]:
    names = [file.name.removesuffix(t) + m for t, m in _PAIRS.items() if file.name.endswith(t)]
    for merges in (file.parent / name for name in names):
        if merges.is_file():
            return side_files.take(merges, "merges.txt", file.parent, findings)
    if file.name == "vocab.json":
        return {}  # a tokenizer of characters has none
    raise UsageError(
        f"--tokenizer {file} has tokens but no merges. Put it in a folder as vocab.json, beside "
        "its merges.txt, and name that folder."
    )
