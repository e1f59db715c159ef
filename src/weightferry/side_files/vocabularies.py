"""Reads vocabulary files without holding them as Python objects.

Gemma 3's tokenizer.json has 33 MB, which parse into about 200 MB. So its tokens and merges are
decoded a few thousand at a time, and only numbers that stand for them are kept.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from weightferry.containers.documents import MOST_JSON_BYTES, Document, parsing
from weightferry.errors import DamagedError
from weightferry.tensors import Stored, Tensor
from weightferry.units import MIB

Batches = Callable[[], Iterable[dict[str, int]]]  # gives the ids by token, a part at a time

# `_BATCH` matches up to 4,096 items of a JSON list or object, each of which may be a flat list.
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_ITEM = rb'(?:[^"\[\]{},]++|%s|\[(?:[^"\[\]]++|%s)*+\])++' % (_STRING, _STRING)
_BATCH = re.compile(rb"(%s(?:,%s){0,4095}+),?" % (_ITEM, _ITEM))
_NOTHING = msgspec.Raw(b"[]")


def shown(content: Tensor, name: str) -> object:
    """A side file as an error names it."""
    return content.file if isinstance(content, Stored) else name


def data_of(content: Tensor, name: str) -> memoryview:
    """The bytes of a side file, without the byte order mark that some editors add."""
    if content.nbytes > MOST_JSON_BYTES:
        problem = f"it is past the limit of {MOST_JSON_BYTES // MIB} MiB"
        raise DamagedError(shown(content, name), problem, "Check the tokenizer.")
    data = content.read().data
    return data[len(BOM_UTF8) :] if bytes(data[: len(BOM_UTF8)]) == BOM_UTF8 else data


class Vocabulary:
    """The id of each token, held by the token's 64-bit hash. A later entry replaces an earlier."""

    def __init__(
        self, batches: Batches, first_pass: Iterable[dict[str, int]] | None = None
    ) -> None:
        """`first_pass` is what `batches` would give, from a caller that has the file open."""
        self._batches = batches
        hashes, ids = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for batch in batches() if first_pass is None else first_pass:
            hashes.append(_hashes(batch))
            ids.append(np.fromiter(batch.values(), np.int64, len(batch)))
        self._hold(hashes, ids)

    def _hold(self, hashes: list[NDArray[np.int64]], ids: list[NDArray[np.int64]]) -> None:
        self._hashes, last = np.unique(np.concatenate(hashes)[::-1], return_index=True)
        self._ids = np.concatenate(ids)[::-1][last]

    @classmethod
    def of(cls, ids: dict[str, int]) -> Self:
        return cls(lambda: [ids])

    def __len__(self) -> int:
        return len(self._ids)

    def __or__(self, other: "Vocabulary") -> "Vocabulary":
        joined = Vocabulary(lambda: (b for part in (self, other) for b in part._batches()), [])
        joined._hold([self._hashes, other._hashes], [self._ids, other._ids])
        return joined

    @property
    def size(self) -> int:
        """The rows that an embedding needs."""
        return int(self._ids.max(initial=-1)) + 1

    def get(self, token: str) -> int | None:
        place = int(np.searchsorted(self._hashes, hash(token)))
        found = place < len(self) and self._hashes[place] == hash(token)
        return int(self._ids[place]) if found else None

    def is_part_of(self, other: "Vocabulary") -> bool:
        return not len(self._unlike(other))

    def differences(self, other: "Vocabulary", most: int) -> tuple[int, list[str]]:
        """How many tokens have another id in `other` or are in only one, and the first of them."""
        ours, theirs = self._unlike(other), other._unlike(self)
        examples: dict[str, None] = {}
        for side, unlike in ((self, ours), (other, theirs)):
            for batch in side._batches() if len(unlike) and len(examples) < most else ():
                differs = np.isin(_hashes(batch), unlike)
                examples |= {t: None for t, chosen in zip(batch, differs, strict=True) if chosen}
                if len(examples) >= most:
                    break
        return len(np.union1d(ours, theirs)), list(examples)[:most]

    def _unlike(self, other: "Vocabulary") -> NDArray[np.int64]:
        """The hashes of our tokens that `other` lacks, or has under another id."""
        if not len(other):
            return self._hashes
        places = np.searchsorted(other._hashes, self._hashes).clip(max=len(other) - 1)
        alike = (other._hashes[places] == self._hashes) & (other._ids[places] == self._ids)
        unlike: NDArray[np.int64] = self._hashes[~alike]
        return unlike


def _hashes(tokens: dict[str, int]) -> NDArray[np.int64]:
    return np.fromiter(map(hash, tokens), np.int64, len(tokens))


class _AddedToken(msgspec.Struct):
    content: str
    id: int = 0


@dataclass(frozen=True)
class TokenizerJson:
    """A tokenizer.json, of which only the settings are held as they are."""

    content: Tensor
    vocabulary: Vocabulary  # with the added tokens
    settings: Document  # the rest of the file, but for the merges

    @classmethod
    def read(cls, content: Tensor) -> Self:
        with _parsing(content):
            settings, vocab, _ = _split(content)
            vocabulary = Vocabulary(partial(_tokens_in, content), _tokens(settings, vocab))
            return cls(content, vocabulary, settings)

    @property
    def added_tokens(self) -> dict[str, int]:
        return _added_tokens(self.settings)

    def digest_of_merges(self) -> str:
        """It covers the scores of a Unigram model too, which take the place of merges there."""
        with _parsing(self.content):
            _, vocab, merges = _split(self.content)
            if _is_list(vocab):
                scored = _batches(vocab, list[tuple[str, float]])
                return digest(f"{token} {score}" for batch in scored for token, score in batch)
            pairs = (pair for batch in _batches(merges, list[str | list[str]]) for pair in batch)
            return digest(pair if isinstance(pair, str) else " ".join(pair) for pair in pairs)


def digest(lines: Iterable[str]) -> str:
    import hashlib

    total = hashlib.sha256()
    for line in lines:
        total.update(line.encode() + b"\n")
    return total.hexdigest()


def read_vocab_json(content: Tensor) -> Vocabulary:
    """It is empty for a file that is no plain table of ids, such as one for each language."""

    def batches() -> Iterator[dict[str, int]]:
        whole = msgspec.json.decode(data_of(content, "vocab.json"), type=msgspec.Raw)
        return _batches(whole, dict[str, int])

    with parsing(shown(content, "vocab.json"), "tokenizer file"):
        try:
            return Vocabulary(batches)
        except (msgspec.ValidationError, _NestedError):
            return Vocabulary.of({})


def _parsing(content: Tensor) -> AbstractContextManager[None]:
    return parsing(shown(content, "tokenizer.json"), "tokenizer file")


def _split(content: Tensor) -> tuple[Document, msgspec.Raw, msgspec.Raw]:
    """The settings of a tokenizer.json, and its vocabulary and merges as they are in the file."""
    decode = partial(msgspec.json.decode, type=dict[str, msgspec.Raw])
    whole = decode(data_of(content, "tokenizer.json"))
    model = decode(whole.pop("model"))
    vocab, merges = model.pop("vocab"), model.pop("merges", _NOTHING)
    settings = {key: msgspec.json.decode(value) for key, value in whole.items()}
    settings["model"] = {key: msgspec.json.decode(value) for key, value in model.items()}
    return settings, vocab, merges if _is_list(merges) else _NOTHING


def _tokens_in(content: Tensor) -> Iterator[dict[str, int]]:
    settings, vocab, _ = _split(content)
    return _tokens(settings, vocab)


def _tokens(settings: Document, vocab: msgspec.Raw) -> Iterator[dict[str, int]]:
    if _is_list(vocab):  # Unigram lists its tokens in order, each with a score
        first = 0
        for batch in _batches(vocab, list[tuple[str, float]]):
            yield {token: number for number, (token, _) in enumerate(batch, first)}
            first += len(batch)
    else:
        yield from _batches(vocab, dict[str, int])
    yield _added_tokens(settings)


def _added_tokens(settings: Document) -> dict[str, int]:
    added = msgspec.convert(settings.get("added_tokens") or [], list[_AddedToken])
    return {token.content: token.id for token in added}


def _is_list(value: msgspec.Raw) -> bool:
    return memoryview(value)[0] == ord("[")


class _NestedError(ValueError):
    """The tokens are not in one flat list or table."""


def _batches(container: msgspec.Raw, kind: Any) -> Iterator[Any]:
    """A JSON list or object that is known to be well formed, in parts of the type `kind`."""
    text = memoryview(container)
    at, end = 1, len(text) - 1
    if text[0] not in b"[{":
        raise _NestedError("its tokens are not in a list or a table")
    while at < end:
        if not (batch := _BATCH.match(text, at, end)) or text[batch.end()] == ord("{"):
            raise _NestedError("its tokens are nested")
        yield msgspec.json.decode(b"".join((text[:1], batch[1], text[end:])), type=kind)
        at = batch.end()
