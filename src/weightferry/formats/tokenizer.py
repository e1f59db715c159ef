"""What a conversion needs to know of a tokenizer: its size and its special ids."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from weightferry.containers.documents import MOST_JSON_BYTES, parsing
from weightferry.errors import DamagedError
from weightferry.tensors import Stored, Tensor

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
IMAGE_TOKENS = {
    "boi_token_index": "<|image_start|>",
    "eoi_token_index": "<|image_end|>",
    "image_token_index": "<|patch|>",
}


class _Added(msgspec.Struct):
    content: str
    id: int = 0


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram has the list


class _TokenizerJson(msgspec.Struct):
    model: _Vocabulary
    added_tokens: list[_Added] = []


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added] = {}
    bos_token: str | _Added | None = None
    eos_token: str | _Added | None = None
    pad_token: str | _Added | None = None


class Tokenizer:
    """Reads the side files of a model, and only when asked."""

    def __init__(self, files: Mapping[str, Tensor]) -> None:
        self._files = files

    @property
    def size(self) -> int | None:
        """None where the files have a vocabulary that we cannot read, or none."""
        return max(self.ids.values()) + 1 if self._base_ids else None

    def require_whole(self) -> None:
        """A file that is copied unread could be half of a download."""
        for name in (name for name in self._files if name.endswith(".json")):
            if name.endswith("config.json"):  # Python wrote these, perhaps with `Infinity`
                with parsing(self._shown(name), "JSON file"):
                    json.loads(self._read(name) or b"")
            else:
                self._load(name, msgspec.Raw)  # a vocabulary is checked without being built

    def id_of(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self.ids.get(token)

    def special_ids(self, *, images: bool) -> dict[str, Any]:
        """As a config names them. A generation config knows best: it can list stop tokens."""
        tokens = dict(IMAGE_TOKENS) if images else {}
        if "tokenizer.json" not in self._files and self._sentencepiece:
            tokens |= {"bos_token_id": "<s>", "eos_token_id": "</s>"}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            config = self._load(name, _TokenizerConfig)
            for key in SPECIAL_IDS:
                if token := getattr(config, key.removesuffix("_id"), None):
                    tokens[key] = token if isinstance(token, str) else token.content
        ids: dict[str, Any] = {key: self.id_of(token) for key, token in tokens.items()}
        generation = self._load("generation_config.json", dict[str, Any]) or {}
        ids |= {key: generation[key] for key in SPECIAL_IDS if generation.get(key) is not None}
        return {key: number for key, number in ids.items() if number is not None}

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        ids: dict[str, int] = self._load("added_tokens.json", dict[str, int]) or {}
        if config := self._load("tokenizer_config.json", _TokenizerConfig):
            ids |= {token.content: number for number, token in config.added_tokens_decoder.items()}
        return ids

    @cached_property
    def ids(self) -> dict[str, int]:
        return self._base_ids | self._added_ids

    @cached_property
    def _base_ids(self) -> dict[str, int]:
        if whole := self._load("tokenizer.json", _TokenizerJson):
            vocab = whole.model.vocab
            ids = vocab if isinstance(vocab, dict) else {e[0]: i for i, e in enumerate(vocab)}
            return ids | {token.content: token.id for token in whole.added_tokens}
        return self._load("vocab.json", dict[str, int]) or self._sentencepiece

    @cached_property
    def _sentencepiece(self) -> dict[str, int]:
        if not (data := self._read("tokenizer.model")):
            return {}
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor(model_proto=data)
            pieces = [model.id_to_piece(number) for number in range(model.get_piece_size())]
        except (RuntimeError, UnicodeError):  # Llama 3 keeps a tiktoken table under this name
            return {}
        return {piece: number for number, piece in enumerate(pieces)}

    def _load(self, name: str, kind: Any) -> Any:
        if (data := self._read(name)) is None:
            return None
        with parsing(self._shown(name), "tokenizer file"):
            return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=kind)

    def _read(self, name: str) -> bytes | None:
        if name not in self._files:
            return None
        if self._files[name].nbytes > MOST_JSON_BYTES:
            raise DamagedError(
                self._shown(name), "it is past the limit of 128 MiB", "Check the tokenizer."
            )
        return self._files[name].read().tobytes()

    def _shown(self, name: str) -> object:
        content = self._files[name]
        return content.file if isinstance(content, Stored) else name
