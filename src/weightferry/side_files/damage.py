"""Stops at a side file that is half of a download, since most of them are copied unread."""

import json
from collections.abc import Mapping

import msgspec

from weightferry.containers.documents import parsing
from weightferry.errors import DamagedError
from weightferry.side_files import known, sentencepiece_model
from weightferry.side_files.vocabularies import data_of, read_vocab_json, shown
from weightferry.tensors import Tensor

_ZEROS = bytes(64)  # a sound SentencePiece model has runs of five or so
_FEWEST_MERGES = 0.9  # for each token of vocab.json


def require_whole(files: Mapping[str, Tensor]) -> None:
    for name, file in files.items():
        if name.endswith(".json"):
            _require_json(file, name)
        elif known.is_tokenizer_file(name) or name.endswith(".py"):
            data = bytes(data_of(file, name))
            if problem := _problem_of(data, name, files):
                raise DamagedError(
                    shown(file, name), f"{problem}, as when a download or copy is cut short"
                )


def _require_json(file: Tensor, name: str) -> None:
    with parsing(shown(file, name), "JSON file"):
        data = data_of(file, name)
        if name.endswith("config.json"):  # Python wrote these, perhaps with `Infinity`
            json.loads(bytes(data))
        else:  # a vocabulary is checked without being built
            msgspec.json.decode(data, type=msgspec.Raw)


def _problem_of(data: bytes, name: str, files: Mapping[str, Tensor]) -> str | None:
    if (offset := data.find(_ZEROS)) >= 0:
        return f"it has a run of zero bytes from offset {offset:,}"
    if not known.SENTENCEPIECE.fullmatch(name.rpartition("/")[2]):
        if data.endswith(bytes(2)):
            return "it ends in zero bytes"
    elif not data:
        return "it is empty"
    elif data.startswith(sentencepiece_model.START) and not sentencepiece_model.is_whole(data):
        return "it ends early"
    # Either sign alone has a harmless cause: an editor, or a large alphabet.
    if name == "merges.txt" and "vocab.json" in files and not data.endswith(b"\n"):
        merges, tokens = data.count(b"\n"), len(read_vocab_json(files["vocab.json"]))
        if merges + 256 < _FEWEST_MERGES * tokens:
            return f"it ends within a line, after {merges:,} merges for {tokens:,} tokens"
    return None
