"""Builds a tokenizer.json, which transformers 4 and 5 read alike, from another library's file."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from weightferry.containers.documents import Document

_LONGEST_TOKEN = 1024  # finding the merges of a token takes the square of its length

# Byte-level tokenizers spell a byte as itself if it prints, and else as the next free character.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))}
_SPACE = "\u2581"  # SentencePiece's


class RankedTokens(NamedTuple):
    """A tiktoken table."""

    tokens: Sequence[bytes]  # in order of rank, which is also the order of their ids
    first_id: int
    special: dict[str, int]  # the ids of the tokens that no text merges into
    pattern: str  # cuts a text into the pieces within which tokens merge
    bos: str  # starts every text


def from_tiktoken(table: RankedTokens) -> bytes:
    """tiktoken merges any two tokens that make a third, and the third's rank says when."""
    spelt = [token.decode("latin-1").translate(_SPELLING) for token in table.tokens]
    ids = {token: number for number, token in enumerate(spelt, table.first_id)}
    merges = [
        f"{left} {right}"
        for token in ids
        for left, right in sorted(_halves(token, ids), key=lambda pair: ids[pair[0]])
    ]
    split = {"type": "Split", "pattern": {"Regex": table.pattern}, "behavior": "Isolated"}
    return _document(
        added_tokens=_added(table.special, special=True),
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, _byte_level(use_regex=False)],
        },
        post_processor=_starting_with(table.bos, table.special[table.bos]),
        decoder=_byte_level(use_regex=True),
        model={
            "type": "BPE",
            "ignore_merges": True,  # a piece that is a token is taken whole, as in tiktoken
            # An added token keeps an id below the others only if it is listed with them.
            "vocab": table.special | ids if table.first_id else ids,
            "merges": merges,
        },
    )


def from_sentencepiece(data: bytes) -> bytes | None:
    """None unless the model is like Llama 2's: merges, bytes for the rest, and no normalising."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=data)
    ids = {model.id_to_piece(number): number for number in range(model.get_piece_size())}
    special = {t: n for t, n in ids.items() if model.is_control(n) or model.is_unknown(n)}
    scores = {
        token: model.get_score(number)
        for token, number in ids.items()
        if token not in special and not model.is_byte(number)
    }
    keeps_text = model.normalize(" \uff21  b") == "  \uff21  b".replace(" ", _SPACE)
    # A model of merges scores each token by its rank, and a unigram model by its probability.
    is_ranked = all(score.is_integer() for score in scores.values())
    if not (keeps_text and is_ranked and "<0x00>" in ids and "<s>" in special):
        return None
    # The tokens that its maker defined have no rank, and are found in a text before any merge.
    defined = {token: ids[token] for token, score in scores.items() if not score and len(token) > 2}
    pairs = [pair for token in scores for pair in _halves(token, scores)]
    # Runs of spaces all have one score. SentencePiece grows the leftmost, which is the longest.
    pairs.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))

    def replacing(old: str, new: str) -> Document:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    first_space = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, first_space]
    return _document(
        added_tokens=_added(special, special=True) + _added(defined, special=False),
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": _SPACE}, replacing(" ", _SPACE)],
        },
        post_processor=_starting_with("<s>", ids["<s>"]),
        decoder={"type": "Sequence", "decoders": decoders},
        model={
            "type": "BPE",
            "unk_token": model.id_to_piece(model.unk_id()),
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": ids,
            "merges": [" ".join(pair) for pair in pairs],
        },
    )


def _halves(token: str, tokens: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each way to make the token of two others."""
    if len(token) > _LONGEST_TOKEN:
        raise ValueError(f"a token is past the limit of {_LONGEST_TOKEN:,} characters")
    cuts = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
    return ((left, right) for left, right in cuts if left in tokens and right in tokens)


def _document(**parts: object) -> bytes:
    absent = {"normalizer": None, "pre_tokenizer": None}
    return msgspec.json.encode({"version": "1.0", **absent, **parts})


def _added(ids: dict[str, int], *, special: bool) -> list[Document]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": n, "content": token, **flags, "special": special} for token, n in ids.items()]


def _byte_level(*, use_regex: bool) -> Document:
    settings = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **settings}


def _starting_with(bos: str, number: int) -> Document:
    def text(name: str, type_id: int) -> list[Document]:
        return [
            {"SpecialToken": {"id": bos, "type_id": type_id}},
            {"Sequence": {"id": name, "type_id": type_id}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": {bos: {"id": bos, "ids": [number], "tokens": [bos]}},
    }
