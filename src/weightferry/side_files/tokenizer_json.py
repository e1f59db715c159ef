"""Builds a tokenizer.json, which transformers 4 and 5 read alike, from another library's file."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from weightferry.containers.documents import Document
from weightferry.side_files.sentencepiece_model import Kind, SentencePiece

# In both releases, this class takes tokenizer.json as it is.
GENERIC = "PreTrainedTokenizerFast"
INPUTS = ["input_ids", "attention_mask"]  # 4 would add `token_type_ids`, which `generate` refuses
# The tokenizer_config.json of a file that is built here, but for its special tokens.
CONFIG: Document = {
    "tokenizer_class": GENERIC,
    "model_input_names": INPUTS,
    "clean_up_tokenization_spaces": False,
}

_LONGEST_TOKEN = 1024  # finding the merges of a token takes the square of its length

# Byte-level tokenizers spell a byte as itself if it prints, and else as the next free character.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))}
SPACE = "\u2581"  # SentencePiece's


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
    return _document(
        added_tokens=_added(table.special),
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [_isolating(table.pattern), _byte_level(use_regex=False)],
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


def from_gpt2_files(
    vocab: bytes, merges: bytes, special: dict[str, int], *, adds_space: bool, bos: str | None
) -> bytes:
    """vocab.json and merges.txt, with GPT-2's rule for splitting a text."""
    lines = (line.decode() for line in merges.splitlines())
    return _document(
        added_tokens=_added(special),
        pre_tokenizer=_byte_level(use_regex=True) | {"add_prefix_space": adds_space},
        post_processor=_starting_with(bos, special[bos]) if bos else None,
        decoder=_byte_level(use_regex=True),
        model={
            "type": "BPE",
            "vocab": msgspec.Raw(vocab),
            "merges": [line for line in lines if line and not line.startswith("#version")],
        },
    )


def can_hold(model: SentencePiece) -> bool:
    """Whether `from_sentencepiece` gives the model's ids for every text."""
    if not model.only_merges or model.of_kind(Kind.UNUSED):
        return False
    normal = model.of_kind(Kind.NORMAL)
    # Of two merges with one score SentencePiece takes the leftmost, which no ranking can say.
    scores = [model.scores[n] for piece, n in normal.items() if piece[1:] and piece.strip(SPACE)]
    return len(set(scores)) == len(scores) and set("".join(normal)) <= normal.keys()


def from_sentencepiece(model: SentencePiece, *, adds_bos: bool) -> bytes:
    """For a model that only merges."""
    ids = {piece: number for number, piece in enumerate(model.pieces)}
    scores = {piece: model.scores[n] for piece, n in model.of_kind(Kind.NORMAL).items()}
    pairs = [pair for token in scores for pair in _halves(token, scores)]
    # Runs of spaces all have one score. SentencePiece grows the leftmost, which is the longest.
    pairs.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
    # These never merge. As added tokens they would each have a space put after them.
    defined = sorted(model.of_kind(Kind.USER_DEFINED), key=len, reverse=True)

    def replacing(old: str, new: str) -> Document:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replacing(" ", SPACE)]
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    bos = model.special_tokens.get("bos_token") if adds_bos else None
    return _document(
        added_tokens=_added(model.of_kind(Kind.CONTROL, Kind.UNKNOWN)),
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=_isolating("|".join(map(re.escape, defined))) if defined else None,
        post_processor=_starting_with(bos, ids[bos]) if bos else None,
        decoder={"type": "Sequence", "decoders": decoders},
        model={
            "type": "BPE",
            "unk_token": model.special_tokens.get("unk_token"),
            "fuse_unk": True,
            "byte_fallback": model.byte_fallback,
            **({"ignore_merges": True} if defined else {}),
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


def _added(ids: dict[str, int]) -> list[Document]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": n, "content": token, **flags, "special": True} for token, n in ids.items()]


def _isolating(pattern: str) -> Document:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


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
