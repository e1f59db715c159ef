"""The tokenizers that Meta and Mistral ship, with the files that transformers needs to load them.

Each release has one file: a SentencePiece model, Llama 3's tiktoken table, or Mistral's Tekken.
"""

from base64 import b64decode

import msgspec

from weightferry import side_files
from weightferry.containers.documents import json_bytes, parsing
from weightferry.findings import Findings
from weightferry.side_files.known import TOKENIZER_CONFIG
from weightferry.side_files.sentencepiece_classes import is_like_llamas
from weightferry.side_files.sentencepiece_model import Kind, SentencePiece
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.side_files.tokenizer_json import (
    CONFIG,
    RankedTokens,
    from_sentencepiece,
    from_tiktoken,
)
from weightferry.side_files.vocabularies import data_of, shown
from weightferry.storage import Location
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

OWN = "own tokenizer"  # what the notes on a release's own tokenizer are about

_MODEL, _TEKKEN, _JSON = "tokenizer.model", "tekken.json", "tokenizer.json"

_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_ENDS = ("<|begin_of_text|>", "<|end_of_text|>")
_LLAMA_3_SPECIAL_COUNT = 256
# By their place after the table's own tokens. Those between them are reserved.
_LLAMA_3_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    9: "eot_id",
}
_SINCE_LLAMA_3_1 = {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
# The special tokens of a tekken.json that is too old to list them.
_TEKKEN_SPECIAL = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
""".split()  # noqa: SIM905


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _TekkenToken(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def of_parent(folder: Location, rows: set[int], findings: Findings) -> dict[str, Tensor]:
    """Llama 1 and 2 have one tokenizer above the folders of all their sizes."""
    if not (file := folder.parent / _MODEL).is_file():
        return {}
    files = side_files.take(file, _MODEL, folder.parent, findings)
    if Tokenizer(files).size not in rows:
        return {}
    findings.note(f"Took the tokenizer from {file}.", about=OWN)
    return files


def for_transformers(
    files: dict[str, Tensor], findings: Findings, *, since_llama_3_1: bool
) -> dict[str, Tensor]:
    """`files`, with what transformers needs if the release has only its maker's own file."""
    if _JSON in files or TOKENIZER_CONFIG in files:
        return files
    # Mistral adds the version to the name, as in tokenizer.model.v3.
    models = sorted(name for name in files if name.startswith(_MODEL))
    if not (name := _TEKKEN if _TEKKEN in files else next(iter(models), None)):
        return files
    data, ends = bytes(data_of(files[name], name)), ("<s>", "</s>")
    with parsing(shown(files[name], name), "tokenizer file"):
        if name == _TEKKEN:
            built: bytes | None = from_tiktoken(_tekken(data))
        elif model := SentencePiece.read(data):
            built = from_sentencepiece(model, adds_bos=True) if is_like_llamas(model) else None
        else:
            named = _LLAMA_3_SPECIAL | (_SINCE_LLAMA_3_1 if since_llama_3_1 else {})
            built, ends = from_tiktoken(_llama_3(data, named)), _LLAMA_3_ENDS
            # Other programs would take a file of this name for a SentencePiece model.
            files = {other: file for other, file in files.items() if other != name}
    if built is None:
        return files
    findings.warn(
        f"Built {_JSON} from {name}. The release has no chat template, so the output has none.",
        about=OWN,
    )
    config = CONFIG | {"bos_token": ends[0], "eos_token": ends[1]}
    return files | {_JSON: InMemory(built), TOKENIZER_CONFIG: InMemory(json_bytes(config))}


def has_same_words(own: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    """Whether each ordinary token has its id in `other` too. Releases rename the special ones."""
    ours, theirs = Tokenizer(own), Tokenizer(other)
    if not ours.size or not theirs.size:
        return True
    special = {token for each in (ours, theirs) if each.whole for token in each.whole.added_tokens}
    if model := ours.sentencepiece:
        special.update(model.of_kind(Kind.CONTROL, Kind.USER_DEFINED))
    _, unlike = ours.vocabulary.differences(theirs.vocabulary, len(special) + 1)
    return all(token in special or ours.id_of(token) is None for token in unlike)


def _llama_3(data: bytes, named: dict[int, str]) -> RankedTokens:
    lines = (line.split() for line in data.splitlines() if line.strip())
    tokens = _in_order([(int(rank), b64decode(token, validate=True)) for token, rank in lines])
    reserved = (f"reserved_special_token_{number}" for number in range(_LLAMA_3_SPECIAL_COUNT))
    special = {
        f"<|{named.get(place) or next(reserved)}|>": len(tokens) + place
        for place in range(_LLAMA_3_SPECIAL_COUNT)
    }
    return RankedTokens(tokens, 0, special, _LLAMA_3_PATTERN, _LLAMA_3_ENDS[0])


def _tekken(data: bytes) -> RankedTokens:
    """The file has more tokens than the model, which takes the first of them."""
    tekken = msgspec.json.decode(data, type=_Tekken)
    count, size = tekken.config.default_num_special_tokens, tekken.config.default_vocab_size
    if not 0 < count < min(size, len(data)):
        raise ValueError("its default_num_special_tokens does not fit")
    tokens = _in_order([(token.rank, token.token_bytes) for token in tekken.vocab[: size - count]])
    named = dict(enumerate(_TEKKEN_SPECIAL))
    if tekken.special_tokens:
        named = {token.rank: token.token_str for token in tekken.special_tokens}
    special = {named.get(number, f"<SPECIAL_{number}>"): number for number in range(count)}
    return RankedTokens(tokens, count, special, tekken.config.pattern, "<s>")


def _in_order(ranked: list[tuple[int, bytes]]) -> list[bytes]:
    if not ranked or any(rank != place for place, (rank, _) in enumerate(ranked)):
        raise ValueError("its tokens are not numbered in order")
    return [token for _, token in ranked]
