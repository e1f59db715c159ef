"""Reads a SentencePiece model: its pieces, and the settings that decide how it splits a text.

The file is a protocol buffer. The numbers here are those of the fields in its schema.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_ENDS_A_WORD, _BYTE_FALLBACK = 3, 24, 35
_REPLACEMENTS, _DUMMY_PREFIX, _FEWER_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_NAMED = {
    "unk_token": (45, b"<unk>"),
    "bos_token": (46, b"<s>"),
    "eos_token": (47, b"</s>"),
    "pad_token": (48, b"<pad>"),
}
_NUMBER, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # how a value is stored

START = bytes([_PIECE << 3 | _SIZED])  # of every model


class Kind(IntEnum):
    """Of a piece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Algorithm(IntEnum):
    """How a text is cut into pieces."""

    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHARACTER = 4


@dataclass(frozen=True)
class SentencePiece:
    """The lists are in order of id."""

    pieces: list[str]
    scores: list[float]
    kinds: list[int]
    special_tokens: dict[str, str]  # by transformers' names, of those that it has
    algorithm: int
    byte_fallback: bool
    adds_space: bool  # before every text
    space_ends_a_word: bool
    keeps_text: bool  # it replaces no character and drops no space

    @classmethod
    def read(cls, data: bytes) -> Self | None:
        """None for anything else, such as the tiktoken table that Llama 3 has by the same name."""
        try:
            return cls._read(data) if data.startswith(START) else None
        except (ValueError, TypeError, struct.error):
            return None

    @classmethod
    def _read(cls, data: bytes) -> Self:
        pieces, scores, kinds, sections = [], [], [], {}
        for number, value in _fields(data):
            if number not in (_PIECE, _TRAINER, _NORMALIZER):
                continue
            fields = dict(_fields(value))
            if number != _PIECE:
                sections[number] = fields
                continue
            pieces.append(fields.get(_TEXT, b"").decode())
            scores.append(struct.unpack("<f", fields.get(_SCORE, bytes(4)))[0])
            kinds.append(fields.get(_KIND, b"\1")[0])
        trainer, normalizer = sections.get(_TRAINER, {}), sections.get(_NORMALIZER, {})
        named = {key: trainer.get(*field).decode() for key, field in _NAMED.items()}
        reserved = {piece for piece, kind in zip(pieces, kinds, strict=True) if kind != Kind.NORMAL}
        return cls(
            pieces,
            scores,
            kinds,
            special_tokens={key: piece for key, piece in named.items() if piece in reserved},
            algorithm=trainer.get(_ALGORITHM, b"\1")[0],
            byte_fallback=any(trainer.get(_BYTE_FALLBACK, b"")),
            adds_space=any(normalizer.get(_DUMMY_PREFIX, b"\1")),
            space_ends_a_word=any(trainer.get(_SPACE_ENDS_A_WORD, b"")),
            keeps_text=not normalizer.get(_REPLACEMENTS)
            and not any(normalizer.get(_FEWER_SPACES, b"\1"))
            and any(normalizer.get(_ESCAPES_SPACES, b"\1")),
        )

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        """The ids of those pieces."""
        return {self.pieces[number]: number for number, k in enumerate(self.kinds) if k in kinds}

    @property
    def only_merges(self) -> bool:
        """Whether it merges the text as it stands, as the models of Llama 2 and Gemma do."""
        return self.algorithm == Algorithm.BPE and self.keeps_text and not self.space_ends_a_word


def require_whole(data: bytes) -> None:
    """The settings come last, so a file that was cut between two pieces lacks them."""
    if _NORMALIZER not in {number for number, _ in _fields(data)}:
        raise ValueError("it ends early")


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The number of each field, and its value as it is stored."""
    at, end = 0, len(data)
    while at < end:
        key, start = _number(data, at)
        if (form := key & 7) == _SIZED:
            size, start = _number(data, start)
            at = start + size
        elif form == _NUMBER and key:
            at = _number(data, start)[1]
        elif form in _FIXED_SIZES:
            at = start + _FIXED_SIZES[form]
        else:
            raise ValueError(f"it has no field at offset {at:,}")
        if at > end:
            raise ValueError("it ends early")
        yield key >> 3, data[start:at]


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A number of up to ten bytes, with seven bits in each, and the offset after it."""
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("it ends early")
