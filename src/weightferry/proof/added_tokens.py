"""Which tokens a tokenizer finds in a text before it splits the rest.

To add a token that is already in the vocabulary changes no id, but it changes how texts split.
"""

import re
from collections.abc import Iterator

from weightferry.side_files.sentencepiece_model import Kind
from weightferry.side_files.tokenizer import END_OF_TEXT, Tokenizer
from weightferry.side_files.vocabularies import Vocabulary

# The special tokens that the classes of transformers assume, and write down when they save.
_OF_A_CLASS = re.compile(
    r"</?s>|<(unk|pad|bos|eos|mask|sep|cls|extra_id_\d+)>|<\|(endoftext|padding)\|>"
    r"|\[(UNK|PAD|CLS|SEP|MASK)\]|▁<(PRE|MID|SUF|EOT)>"
)
_PAD_OF_A_CLASS = {
    "Qwen": END_OF_TEXT,
    "GPTNeoX": "<|padding|>",
    "Bert": "[PAD]",
    **dict.fromkeys(("BertGeneration", "Gemma", "Roberta", "T5", "XLM"), "<pad>"),
}


def in_only_one(a: Tokenizer, b: Tokenizer) -> tuple[list[str], list[str]]:
    """Those that only `a` adds and those that only `b` adds, of the tokens that both have."""
    ours, theirs = _stated(a), _stated(b)
    return _lacking(b, ours - theirs), _lacking(a, theirs - ours)


def extend(bare: Tokenizer, whole: Tokenizer) -> bool:
    """Whether the added tokens of `whole` are all that its vocabulary has beyond `bare`'s."""
    added = {token: whole.id_of(token) or 0 for token in _stated(whole)}
    extended = bare.vocabulary | Vocabulary.of(added)
    return bare.vocabulary.is_part_of(whole.vocabulary) and whole.vocabulary.is_part_of(extended)


def has_other_pad(saved: Tokenizer, original: Tokenizer) -> bool:
    ours, theirs = (tokenizer.special_tokens.get("pad_token") for tokenizer in (saved, original))
    if ours is None or theirs is not None or "pad_token" in original.config:
        return ours not in (None, theirs)
    name = str(saved.config.get("tokenizer_class"))
    return not any(name.startswith(start) and ours == pad for start, pad in _PAD_OF_A_CLASS.items())


def _lacking(tokenizer: Tokenizer, tokens: set[str]) -> list[str]:
    """Those of `tokens` that it has, but would not add when it is loaded either."""
    left = {t for t in tokens if tokenizer.id_of(t) is not None and not _OF_A_CLASS.fullmatch(t)}
    if left and (model := tokenizer.sentencepiece):
        left -= model.of_kind(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED).keys()
    return sorted(left)


def _stated(tokenizer: Tokenizer) -> set[str]:
    settings = (tokenizer.config, tokenizer.document("special_tokens_map.json"))
    named = [
        value
        for document in settings
        for key, value in document.items()
        if key.endswith(("_token", "_special_tokens"))
    ]
    in_json = tokenizer.whole.added_tokens if tokenizer.whole else {}
    return {*tokenizer.added_ids, *in_json, *_texts(named)}


def _texts(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text) | {"content": str(text)}:
                yield text
            case list(items):
                pending += items
            case dict(items):
                pending += items.values()
