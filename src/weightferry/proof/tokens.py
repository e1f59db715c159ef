"""Compares what turns text into tokens and what stops generation, by meaning and not by bytes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from weightferry import side_files
from weightferry.containers.documents import Document, parsing
from weightferry.errors import DamagedError, show, some
from weightferry.proof import added_tokens
from weightferry.side_files import vocabularies
from weightferry.side_files.known import GENERATION, TEMPLATES, is_vocabulary
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.tensors import Tensor
from weightferry.units import MIB

FilesAndConfig = tuple[Mapping[str, Tensor], Document]

_MATCHING = ("lstrip", "rstrip", "single_word")  # how an added token is found in a text
_PIPELINE = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model")
# With a class of its own, transformers 5 builds these steps anew and ignores those in the file.
_BUILT_BY_THE_CLASS = ("normalizer", "pre_tokenizer", "decoder", "model")
_COMPARED_BY_MEANING = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
)


class _Side:
    """The tokenizer and the generation config of A or of B."""

    def __init__(self, files: Mapping[str, Tensor], config: Document, label: str) -> None:
        self.label = label
        self.config = config
        self.files = files
        self.tokenizer_files = set(side_files.of_tokenizer(files))

    @property
    def is_bare(self) -> bool:
        """Whether it is a vocabulary alone, as Megatron and NeMo 1 keep one."""
        return all(map(is_vocabulary, self.tokenizer_files))

    @property
    def can_add_tokens(self) -> bool:
        return "tokenizer.json" in self.files or not self.is_bare

    @contextmanager
    def _naming_the_side(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(f"{error.args[0]} of {self.label}", *error.args[1:]) from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer({name: self.files[name] for name in self.tokenizer_files})
        with self._naming_the_side():
            _ = tokenizer.vocabulary, tokenizer.special_ids(images=False)
        return tokenizer

    def lines(self, name: str) -> list[bytes]:
        with self._naming_the_side():
            return bytes(vocabularies.data_of(self.files[name], name)).splitlines()

    def document(self, name: str) -> Document:
        with self._naming_the_side():
            return Tokenizer(self.files).document(name)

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
        with parsing(f"tokenizer_config.json of {self.label}", "chat template"):
            listed = [{"name": "default", "template": given}] if isinstance(given, str) else given
            inline = {entry["name"]: entry["template"].encode().splitlines() for entry in listed}
        files = {PurePosixPath(n).stem: n for n in self.files if n.startswith(TEMPLATES)}
        if "chat_template.jinja" in self.files:
            files["default"] = "chat_template.jinja"
        return {name: self.lines(file) for name, file in files.items()} or inline

    def pipeline(self) -> Document:
        """tokenizer.json, but for its vocabulary and merges."""
        assert self.tokenizer.whole
        steps = dict(self.tokenizer.whole.settings)
        with parsing(f"tokenizer.json of {self.label}", "tokenizer file"):
            steps["post_processor"] = _additions(steps.get("post_processor"))
            steps["added_tokens"] = {
                flag: {t["content"] for t in steps.get("added_tokens") or [] if t.get(flag)}
                for flag in _MATCHING
            }
        return {step: steps.get(step) for step in _PIPELINE}

    def digest_of_merges(self) -> str | None:
        if whole := self.tokenizer.whole:
            with self._naming_the_side():
                return whole.digest_of_merges()
        if "merges.txt" not in self.files:
            return None
        lines = (line.decode(errors="replace") for line in self.lines("merges.txt"))
        return vocabularies.digest(m for m in lines if m and not m.startswith("#version"))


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


def differences(first: FilesAndConfig, second: FilesAndConfig, notes: list[str]) -> list[str]:
    """A sentence for each difference. What could not be compared is added to `notes`."""
    a, b = _Side(*first, "A"), _Side(*second, "B")
    found = list(_of_tokenizers(a, b, notes))
    if found and not any(_of_tokenizers(a, b, [], saved_again=True)):
        rebuilt = "B's tokenizer as transformers rebuilds it when a trainer saves it"
        form = "only the vocabulary of B's tokenizer" if a.is_bare else rebuilt
        notes.append(f"A has {form}. If B was exported with --base, give diff the same --base.")
    return [*found, *_of_special_ids(a, b, notes)]


def first_difference(saved: Mapping[str, Tensor], original: Mapping[str, Tensor]) -> str | None:
    """None if the tokenizer `saved` (A) is only `original` (B), loaded and saved again.

    What the form of `saved` has no place for, such as a chat template, counts as unchanged.
    """
    a, b = _Side(saved, {}, "A"), _Side(original, {}, "B")
    return next(_of_tokenizers(a, b, [], saved_again=True), None)


def _of_tokenizers(
    a: _Side, b: _Side, notes: list[str], *, saved_again: bool = False
) -> Iterator[str]:
    if not a.tokenizer_files or not b.tokenizer_files:
        lacking = " or ".join(side.label for side in (a, b) if not side.tokenizer_files)
        notes.append(f"Tokenizers were not compared: there is none in {lacking}.")
        return
    shared = a.tokenizer_files & b.tokenizer_files
    changed = sorted(name for name in shared if not _same_bytes(a.files[name], b.files[name]))
    if not changed and a.tokenizer_files == b.tokenizer_files:
        return
    if saved_again and a.is_bare and shared == a.tokenizer_files and not changed:
        return

    if readable := bool(a.tokenizer.size and b.tokenizer.size):
        may_lack_added = saved_again and not a.can_add_tokens
        if not (may_lack_added and added_tokens.extend(a.tokenizer, b.tokenizer)):
            yield from _of_vocabularies(a, b)
        if a.can_add_tokens and b.can_add_tokens:
            yield from _of_added_tokens(a, b)
    else:
        notes.append("A vocabulary is in an unknown form, so its files were compared as bytes.")
    if "tokenizer.json" in changed:
        ours, theirs = a.pipeline(), b.pipeline()
        if saved_again and _was_built_by_the_class_of(a.tokenizer, b.tokenizer):
            ours = {step: ours[step] for step in ours if step not in _BUILT_BY_THE_CLASS}
        for contrast in _contrasts(ours, theirs):
            yield f"tokenizer.json differs in {contrast}."
        if a.digest_of_merges() != b.digest_of_merges():
            yield "tokenizer.json differs in model.merges, or in the scores of its tokens."
    elif "tokenizer.json" not in shared:
        if "tokenizer.json" in a.tokenizer_files | b.tokenizer_files:
            notes.append("Only one side has tokenizer.json, so how text is split was not compared.")
            merges = a.digest_of_merges(), b.digest_of_merges()
            if None not in merges and merges[0] != merges[1]:
                yield "The tokenizers have other merges."
        for name in changed:
            understood = name in _COMPARED_BY_MEANING and (readable or name != "vocab.json")
            if not (understood or name.endswith((".jinja", ".py")) or _same_lines(a, b, name)):
                yield f"{name} differs."
    if not (saved_again and a.is_bare):
        yield from _of_settings(a, b)
    if (saved_again or not b.is_bare) and added_tokens.has_other_pad(a.tokenizer, b.tokenizer):
        pads = (show(side.tokenizer.special_tokens.get("pad_token")) for side in (a, b))
        text = "The tokenizer's pad_token is {} in A and {} in B.".format(*pads)
        if saved_again:
            yield text
        notes.append(text)  # no text gets other ids


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    """Reads a part at a time, since a tokenizer can take a sixth of the memory ceiling."""
    size, step = first.nbytes, 4 * MIB
    parts = ((start, min(step, size - start)) for start in range(0, size, step))
    return size == second.nbytes and all(
        first.narrow(0, *part).read().tobytes() == second.narrow(0, *part).read().tobytes()
        for part in parts
    )


def _same_lines(a: _Side, b: _Side, name: str) -> bool:
    return a.lines(name) == b.lines(name)


def _was_built_by_the_class_of(saved: Tokenizer, original: Tokenizer) -> bool:
    """Whether transformers 5 saved the one with the class and options that the other has.

    It then loads both as the same tokenizer, whatever their files say of the steps that it builds.
    """
    ours, theirs = (
        str(tokenizer.config.get("tokenizer_class") or "").removesuffix("Fast")
        for tokenizer in (saved, original)
    )
    has_own_class = ours not in ("", "TokenizersBackend", "PreTrainedTokenizer")
    same_options = all(
        saved.config.get(key) in (None, original.config.get(key, default))
        for key, default in (("add_prefix_space", ours == "LlamaTokenizer"), ("legacy", False))
        if original.config.get(key, default) is not None
    )
    return "backend" in saved.config and has_own_class and theirs in ("", ours) and same_options


def _of_vocabularies(a: _Side, b: _Side) -> Iterator[str]:
    ours, theirs = a.tokenizer.vocabulary, b.tokenizer.vocabulary
    count, tokens = ours.differences(theirs, most=3)
    if count:
        examples = (f"{show(t)} ({ours.get(t)} in A, {theirs.get(t)} in B)" for t in tokens)
        rest = f" and {count - len(tokens):,} more" if count > len(tokens) else ""
        yield f"The tokenizers give other ids to {', '.join(examples)}{rest}."


def _of_added_tokens(a: _Side, b: _Side) -> Iterator[str]:
    for side, only in zip((a, b), added_tokens.in_only_one(a.tokenizer, b.tokenizer), strict=True):
        if only:
            yield (
                f"Only {side.label} has {some(list(map(show, only)), 3)} among its added tokens, "
                "so the tokenizers split text differently."
            )


def _of_settings(a: _Side, b: _Side) -> Iterator[str]:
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
