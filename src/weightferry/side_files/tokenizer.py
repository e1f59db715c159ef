"""What a conversion needs to know of a tokenizer: its size and its special ids."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import msgspec

from weightferry.containers.documents import Document, parsing
from weightferry.side_files import vocabularies
from weightferry.side_files.known import GENERATION, TOKENIZER_CONFIG
from weightferry.side_files.sentencepiece_model import SentencePiece
from weightferry.side_files.vocabularies import TokenizerJson, Vocabulary, data_of, shown
from weightferry.tensors import Tensor

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Llama 4's config has the ids of these. NeMo does not record them, so they are looked up.
IMAGE_TOKENS = {
    "boi_token_index": "<|image_start|>",
    "eoi_token_index": "<|image_end|>",
    "image_token_index": "<|patch|>",
}
END_OF_TEXT = "<|endoftext|>"

# The start and end tokens that the classes of transformers assume where no file names any.
_USUAL_ENDS = (
    ("<|begin_of_text|>", "<|end_of_text|>"),
    (END_OF_TEXT, END_OF_TEXT),
    ("<bos>", "<eos>"),
    ("<s>", "</s>"),
)


class _Added(msgspec.Struct):
    content: str


class _SpecialTokens(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added] = {}
    bos_token: str | _Added | None = None
    eos_token: str | _Added | None = None
    pad_token: str | _Added | None = None


class Tokenizer:
    """Reads the side files of a model, and only when asked."""

    def __init__(self, files: Mapping[str, Tensor]) -> None:
        self.files = files

    @property
    def size(self) -> int | None:
        """None where the files have a vocabulary that we cannot read, or none."""
        return self.vocabulary.size if self._stored else None

    def id_of(self, token: str) -> int | None:
        return self.added_ids[token] if token in self.added_ids else self._stored.get(token)

    def special_ids(self, *, images: bool) -> dict[str, Any]:
        """As a config names them. A generation config knows best: it can list stop tokens."""
        tokens = {f"{key}_id": token for key, token in self.special_tokens.items()}
        tokens |= IMAGE_TOKENS if images else {}
        ids: dict[str, Any] = {key: self.id_of(token) for key, token in tokens.items()}
        generation = self.document(GENERATION)
        ids |= {key: generation[key] for key in SPECIAL_IDS if generation.get(key) is not None}
        return {key: number for key, number in ids.items() if number is not None}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and `pad_token`, of those that there are."""
        tokens = {}
        for name in ("special_tokens_map.json", TOKENIZER_CONFIG):
            stated = self._typed(name, _SpecialTokens)
            for key in (key.removesuffix("_id") for key in SPECIAL_IDS):
                if token := getattr(stated, key):
                    tokens[key] = token if isinstance(token, str) else token.content
        if "eos_token" not in tokens and "eos_token" not in self.config:
            own = self.sentencepiece.special_tokens if not self.whole and self.sentencepiece else {}
            if "eos_token" in own:
                return {key: own[key] for key in ("bos_token", "eos_token") if key in own} | tokens
            # RoBERTa's vocabulary has GPT-2's token too, but not as an added one.
            added = self.whole.added_tokens if self.whole else {}
            for bos, eos in sorted(_USUAL_ENDS, key=lambda ends: ends[1] not in added):
                if self.id_of(bos) is not None and self.id_of(eos) is not None:
                    is_qwens = str(self.config.get("tokenizer_class")).startswith("Qwen")
                    return ({} if is_qwens else {"bos_token": bos}) | {"eos_token": eos} | tokens
        return tokens

    @cached_property
    def config(self) -> Document:
        return self.document(TOKENIZER_CONFIG)

    @cached_property
    def whole(self) -> TokenizerJson | None:
        """tokenizer.json, which describes the whole tokenizer in one file."""
        content = self.files.get("tokenizer.json")
        return None if content is None else TokenizerJson.read(content)

    @cached_property
    def sentencepiece(self) -> SentencePiece | None:
        if (content := self.files.get("tokenizer.model")) is None:
            return None
        return SentencePiece.read(bytes(data_of(content, "tokenizer.model")))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        with self._parsing(TOKENIZER_CONFIG):
            return self._stored | Vocabulary.of(self.added_ids)

    def document(self, name: str) -> Document:
        """A small JSON file, which is empty if there is none."""
        if name not in self.files:
            return {}
        with self._parsing(name):
            return {**json.loads(bytes(data_of(self.files[name], name)))}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """Of the tokens that the config and added_tokens.json list."""
        ids: dict[str, int] = self._typed("added_tokens.json", dict[str, int])
        decoder = self._typed(TOKENIZER_CONFIG, _SpecialTokens).added_tokens_decoder
        return ids | {token.content: number for number, token in decoder.items()}

    @cached_property
    def _stored(self) -> Vocabulary:
        if self.whole:
            return self.whole.vocabulary
        if "vocab.json" in self.files:
            return vocabularies.read_vocab_json(self.files["vocab.json"])
        pieces = self.sentencepiece.pieces if self.sentencepiece else []
        return Vocabulary(lambda: [{piece: number for number, piece in enumerate(pieces)}])

    def _typed(self, name: str, kind: Any) -> Any:
        document = self.document(name)
        with self._parsing(name):
            return msgspec.convert(document, kind, str_keys=True)

    def _parsing(self, name: str) -> AbstractContextManager[None]:
        return parsing(shown(self.files[name], name) if name in self.files else name, "JSON file")
