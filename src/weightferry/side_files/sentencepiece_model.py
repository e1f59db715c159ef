"""Reads a SentencePiece model: its pieces, and the settings that decide how it splits a text."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

START = b"\n"  # of every model: it is a protocol buffer whose first field is a piece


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
        if not (model := _parsed(data)):
            return None
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        pieces, kinds = [p.piece for p in model.pieces], [p.type for p in model.pieces]
        if not all(isinstance(piece, str) for piece in pieces):  # protobuf gives bad UTF-8 as bytes
            return None
        reserved = {piece for piece, kind in zip(pieces, kinds, strict=True) if kind != Kind.NORMAL}
        named = {f"{n}_token": getattr(trainer, f"{n}_piece") for n in ("unk", "bos", "eos", "pad")}
        return cls(
            pieces,
            [piece.score for piece in model.pieces],
            kinds,
            special_tokens={key: piece for key, piece in named.items() if piece in reserved},
            algorithm=trainer.model_type,
            byte_fallback=trainer.byte_fallback,
            adds_space=normalizer.add_dummy_prefix,
            space_ends_a_word=trainer.treat_whitespace_as_suffix,
            keeps_text=normalizer.escape_whitespaces
            and not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces),
        )

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        """The ids of those pieces."""
        return {self.pieces[number]: number for number, k in enumerate(self.kinds) if k in kinds}

    @property
    def only_merges(self) -> bool:
        """Whether it merges the text as it stands, as the models of Llama 2 and Gemma do."""
        return self.algorithm == Algorithm.BPE and self.keeps_text and not self.space_ends_a_word


def is_whole(data: bytes) -> bool:
    """The settings come last, so a file that was cut between two pieces lacks them."""
    model = _parsed(data)
    return bool(model and any(map(model.HasField, ("trainer_spec", "normalizer_spec"))))


def _parsed(data: bytes) -> Any:
    if not data.startswith(START):
        return None
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema

    try:
        return schema.ModelProto.FromString(data)  # type: ignore[attr-defined]
    except (DecodeError, UnicodeDecodeError):
        return None
