"""Compares what turns text into tokens and what stops generation, by meaning and not by bytes."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from weightferry.containers.documents import MOST_JSON_BYTES, Document, parsing
from weightferry.errors import DamagedError, some
from weightferry.formats.side_files import is_tokenizer_file
from weightferry.formats.tokenizer import Tokenizer
from weightferry.model import Model
from weightferry.model.stated import show

GENERATION = "generation_config.json"
_MATCHING = ("lstrip", "rstrip", "single_word")  # how an added token is found in a text
_PIPELINE = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model")
_TEMPLATES = "additional_chat_templates/"


class _Side:
    def __init__(self, model: Model, label: str) -> None:
        self.label = label
        self.config = model.hf_config
        self.files = model.files
        self.tokenizer_files = set(filter(is_tokenizer_file, model.files))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer({name: self.files[name] for name in self.tokenizer_files})
        try:
            _ = tokenizer.ids, tokenizer.special_ids(images=False)
        except DamagedError as error:
            raise DamagedError(self._shown(error.args[0]), *error.args[1:]) from None
        return tokenizer

    def _shown(self, name: str) -> str:
        return f"{name} of {self.label}"

    def data(self, name: str) -> bytes:
        if self.files[name].nbytes > MOST_JSON_BYTES:
            raise DamagedError(
                self._shown(name), "it is past the limit of 128 MiB", "Check the tokenizer."
            )
        return self.files[name].read().tobytes()

    def lines(self, name: str) -> list[bytes]:
        return self.data(name).removeprefix(BOM_UTF8).splitlines()

    def document(self, name: str) -> Document:
        with parsing(self._shown(name), "JSON file"):
            return {**json.loads(self.data(name))} if name in self.files else {}

    @cached_property
    def generation(self) -> Document:
        return self.document(GENERATION)

    def stated(self, key: str) -> tuple[set[str], set[str]] | None:
        """The ids in the generation config and in the config. Without either, servers stop at the
        tokenizer's."""
        config = self.config
        if key == "eos_token_id" and "model_type" in config and key not in config | self.generation:
            config = self.tokenizer.special_ids(images=False)
        if key not in config | self.generation:
            return None
        return _ids(self.generation.get(key)), _ids(config.get(key))

    def chat_templates(self) -> dict[str, list[bytes]]:
        """By name, as lines: Jinja reads every line ending alike."""
        stated = self.document("chat_template.json") or self.document("tokenizer_config.json")
        given = stated.get("chat_template") or []
        with parsing(self._shown("tokenizer_config.json"), "chat template"):
            listed = [{"name": "default", "template": given}] if isinstance(given, str) else given
            inline = {entry["name"]: entry["template"].encode().splitlines() for entry in listed}
        files = {PurePosixPath(n).stem: n for n in self.files if n.startswith(_TEMPLATES)}
        if "chat_template.jinja" in self.files:
            files["default"] = "chat_template.jinja"
        return {name: self.lines(file) for name, file in files.items()} or inline

    def pipeline(self) -> Document:
        """tokenizer.json, but for its vocabulary."""
        whole = self.document("tokenizer.json")
        with parsing(self._shown("tokenizer.json"), "tokenizer file"):
            model = whole["model"]
            if isinstance(model["vocab"], dict):  # a list has scores too
                del model["vocab"]
            merges = model.get("merges") or []
            model["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
            whole["post_processor"] = _additions(whole.get("post_processor"))
            whole["added_tokens"] = {
                flag: {t["content"] for t in whole.get("added_tokens") or [] if t.get(flag)}
                for flag in _MATCHING
            }
        return {step: whole.get(step) for step in _PIPELINE}

    def merges(self) -> list[bytes] | None:
        if "tokenizer.json" in self.files:
            return [pair.encode() for pair in self.pipeline()["model"]["merges"]]
        if "merges.txt" not in self.files:
            return None
        lines = self.lines("merges.txt")
        return [line for line in lines if line and not line.startswith(b"#version")]


def _additions(processor: Document | None) -> list[Any]:
    """What a post-processor puts around a text. Several spell "nothing"."""
    match processor:
        case None | {"type": "ByteLevel"}:
            return []
        case {"type": "Sequence", "processors": steps}:
            return [addition for step in steps for addition in _additions(step)]
        case {"type": "TemplateProcessing", "single": pieces}:
            return pieces if len(pieces) > 1 else []
    return [processor]


def differences(first: Model, second: Model, notes: list[str]) -> list[str]:
    a, b = _Side(first, "A"), _Side(second, "B")
    return [*_of_tokenizers(a, b, notes), *_of_special_ids(a, b, notes)]


def _of_tokenizers(a: _Side, b: _Side, notes: list[str]) -> Iterator[str]:
    if not a.tokenizer_files or not b.tokenizer_files:
        lacking = " or ".join(side.label for side in (a, b) if not side.tokenizer_files)
        notes.append(f"Tokenizers were not compared: there is none in {lacking}.")
        return
    shared = a.tokenizer_files & b.tokenizer_files
    changed = sorted(name for name in shared if a.data(name) != b.data(name))
    if not changed and a.tokenizer_files == b.tokenizer_files:
        return

    ours, theirs = a.tokenizer.ids, b.tokenizer.ids
    if not a.tokenizer.size or not b.tokenizer.size:
        notes.append("A vocabulary is in an unknown form, so its files were compared as bytes.")
    elif ours != theirs:
        tokens = [token for token in ours | theirs if ours.get(token) != theirs.get(token)]
        examples = (f"{show(t)} ({ours.get(t)} in A, {theirs.get(t)} in B)" for t in tokens)
        yield f"The tokenizers give other ids to {some(examples, 3)}."
    if "tokenizer.json" in changed:
        for contrast in _contrasts(a.pipeline(), b.pipeline()):
            yield f"tokenizer.json differs in {contrast}."
    elif "tokenizer.json" not in shared:
        if "tokenizer.json" in a.tokenizer_files | b.tokenizer_files:
            notes.append("Only one side has tokenizer.json, so how text is split was not compared.")
            if None not in (merges := (a.merges(), b.merges())) and merges[0] != merges[1]:
                yield "The tokenizers have other merges."
        for name in changed:
            if not name.endswith((".json", ".jinja", ".py")) and a.lines(name) != b.lines(name):
                yield f"{name} differs."
    if a.chat_templates() != b.chat_templates():
        yield "The chat templates differ."
    special = [side.tokenizer.special_ids(images=False) for side in (a, b)]
    for key in ("bos_token_id", "eos_token_id"):
        if (one := special[0].get(key)) != (other := special[1].get(key)):
            yield f"The tokenizer's {key} is {one} in A and {other} in B."
    adds = a.document("tokenizer_config.json"), b.document("tokenizer_config.json")
    for key in ("add_bos_token", "add_eos_token", "add_prefix_space"):
        if {repr(config.get(key)) for config in adds} == {"True", "False"}:
            yield f"The tokenizer's {key} is {adds[0][key]} in A and {adds[1][key]} in B."
    if len({bool(config.get("split_special_tokens")) for config in adds}) > 1:
        yield "Only one tokenizer has split_special_tokens."


def _contrasts(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    """Where two documents disagree. A key that only one has is a default of a newer release."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and path.count(".") < 2:
        for key in ours:
            if key in theirs:
                yield from _contrasts(ours[key], theirs[key], f"{path}.{key}")
    elif (ours or None) != (theirs or None):
        short = all(isinstance(value, str | int) for value in (ours, theirs))
        yield path[1:] + (f": {show(ours)} in A, {show(theirs)} in B" if short else "")


def _of_special_ids(a: _Side, b: _Side, notes: list[str]) -> Iterator[str]:
    # transformers stops at those of generation_config.json, if it has any. vLLM adds the config's.
    for key, what in (("eos_token_id", "stop tokens"), ("bos_token_id", "start token")):
        by_side = {side.label: side.stated(key) for side in (a, b)}
        if silent := [label for label, ids in by_side.items() if ids is None]:
            notes.append(f"{key} was not compared: it is not recorded in {' or '.join(silent)}.")
            continue
        stated = list(filter(None, by_side.values()))
        used = [generation or config for generation, config in stated]
        both = [generation | config for generation, config in stated]
        if used[0] != used[1] or both[0] != both[1]:
            ours, theirs = (_listed(ids) for ids in (used if used[0] != used[1] else both))
            yield f"The {what} ({key}): {ours} in A, {theirs} in B."
    ignored = ("eos_token_id", "bos_token_id", "transformers_version", "_from_model_config")
    keys = (key for key in a.generation | b.generation if key not in ignored)
    if others := [key for key in keys if a.generation.get(key) != b.generation.get(key)]:
        notes.append(f"The defaults in {GENERATION} differ: {some(others)}.")


def _ids(stated: Any) -> set[str]:
    listed = stated if isinstance(stated, list) else [stated]
    return {show(number).removesuffix(".0") for number in listed if number is not None}


def _listed(ids: set[str]) -> str:
    return some(sorted(ids, key=lambda text: (len(text), text)), 12) or "none"
