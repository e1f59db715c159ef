"""Gives a model its own tokenizer_config.json back, after a format needed an adapted one.

The record lies beside the tokenizer, because NeMo copies that folder from one checkpoint of a run
to the next.
"""

import json
from collections.abc import Mapping

import msgspec

from weightferry.containers.documents import json_bytes
from weightferry.side_files.known import TOKENIZER_CONFIG
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

RECORD = "tokenizer_config.original.json"
_ANY_BYTES = "surrogateescape"


class _Record(msgspec.Struct):
    original: str | None  # None if the model had no such file
    written: str
    added: list[str] = []  # the files that only the written config needs


def with_record(adapted: Mapping[str, Tensor], original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    before = original.get(TOKENIZER_CONFIG)
    record = _Record(
        None if before is None else _text(before),
        _text(adapted[TOKENIZER_CONFIG]),
        sorted(adapted.keys() - {*original, TOKENIZER_CONFIG}),
    )
    return {**adapted, RECORD: InMemory(json_bytes(msgspec.structs.asdict(record)))}


def restored(files: dict[str, Tensor], record: bytes) -> dict[str, Tensor]:
    """A config that someone has changed since we wrote it stays as it is."""
    try:
        found = msgspec.convert(json.loads(record), _Record)
        original = None if found.original is None else found.original.encode(errors=_ANY_BYTES)
    except (ValueError, RecursionError):  # there is no record, or the adapted config has to do
        return files
    if TOKENIZER_CONFIG not in files or _text(files[TOKENIZER_CONFIG]) != found.written:
        return files
    own = {n: file for n, file in files.items() if n not in (*found.added, TOKENIZER_CONFIG)}
    return own if original is None else own | {TOKENIZER_CONFIG: InMemory(original)}


def _text(content: Tensor) -> str:
    return content.read().tobytes().decode(errors=_ANY_BYTES)
