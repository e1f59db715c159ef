"""Turns a tiktoken table, which ranks tokens of bytes, into a tokenizer.json for transformers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from weightferry.containers.documents import Document

# Byte-level tokenizers spell a byte as itself if it prints, and else as the next free character.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))}


class RankedTokens(NamedTuple):
    tokens: Sequence[bytes]  # in order of rank, which is also the order of their ids
    first_id: int
    special: dict[str, int]  # the ids of the tokens that no text merges into
    pattern: str  # cuts a text into the pieces within which tokens merge
    bos: str  # starts every text


def tokenizer_json(table: RankedTokens) -> bytes:
    spelt = [token.decode("latin-1").translate(_SPELLING) for token in table.tokens]
    ids = {token: number for number, token in enumerate(spelt, table.first_id)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    split = {"type": "Split", "pattern": {"Regex": table.pattern}, "behavior": "Isolated"}
    document = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, **flags, "special": True}
            for token, number in table.special.items()
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, _byte_level(use_regex=False)],
        },
        "post_processor": _starting_with(table.bos, table.special[table.bos]),
        "decoder": _byte_level(use_regex=True),
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # a piece that is a token is taken whole, as in tiktoken
            # An added token keeps an id below the others only if it is listed with them.
            "vocab": table.special | ids if table.first_id else ids,
            "merges": list(_merges(ids)),
        },
    }
    return msgspec.json.encode(document)


def _merges(ids: dict[str, int]) -> Iterator[str]:
    """tiktoken merges any two tokens that make a third, and the third's rank says when."""
    for token in ids:
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        pairs = [(ids[a], ids[b], f"{a} {b}") for a, b in halves if a in ids and b in ids]
        yield from (merge for _, _, merge in sorted(pairs))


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
