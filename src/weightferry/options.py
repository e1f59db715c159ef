"""The keywords of the public functions. Each means what the command's option of its name does."""

from collections.abc import Collection, Mapping
from typing import Any, TypedDict, cast

from weightferry.engine import Progress
from weightferry.storage import Address


class SourceOptions(TypedDict, total=False):
    """How to read a source."""

    source_format: str | None  # --from
    # The address of a file. For a state dict, also a dictionary or a transformers config.
    config: Any
    iteration: int | str | None
    tokenizer: Address | None
    base: Address | None
    lora: Address | None
    vocab_size: int | None
    text_only: bool
    undo: Collection[str]
    drop: Collection[str]
    accept: Collection[str]
    set: Mapping[str, Any] | None


class TargetOptions(TypedDict, total=False):
    """What to write."""

    dtype: str | None
    model: str | None
    init_head: bool
    max_shard_size: int | str | None
    tp: int | None
    pp: int | None
    vp: int | None
    ep: int | None
    etp: int | None
    first_stage_layers: int | None
    last_stage_layers: int | None
    transformer_impl: str | None
    min_lr: float | None
    training_state: bool | None  # None: as the two formats suggest


class RunOptions(TypedDict, total=False):
    """How to run. None of these changes a byte of the output."""

    overwrite: bool
    verify: bool
    dry_run: bool
    threads: int | None
    max_memory: int | str | None
    ray: str | None
    progress: Progress | None  # called from worker threads, with the bytes written and in all


class ConvertOptions(SourceOptions, TargetOptions, RunOptions, total=False):
    """All that `convert` takes."""


def reject_unknown(options: Mapping[str, object], known: type) -> None:
    """As Python would, were the keywords spelt out in the signature."""
    if unknown := options.keys() - known.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def source_options_in(options: ConvertOptions) -> SourceOptions:
    names = SourceOptions.__annotations__
    return cast(SourceOptions, {name: value for name, value in options.items() if name in names})


def several(words: Collection[str] | None) -> Collection[str]:
    """A lone string is one word, and not its letters."""
    return [words] if isinstance(words, str) else words or ()


def settings_in(accept: Collection[str] | None) -> list[str]:
    """The names in `--accept`, each value of which may list several with commas."""
    names = (name.strip() for listed in several(accept) for name in listed.split(","))
    return [name for name in names if name]
