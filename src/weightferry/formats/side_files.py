"""Tokenizer, chat template, generation and processor files, which travel byte for byte."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Stored, Tensor

_TOKENIZER = (
    "tokeniz*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template*",
    "additional_chat_templates/*",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)
_OTHERS = (
    "generation_config.json",
    "*processor_config.json",
    # The code that an `auto_map` names, and not a user's own scripts.
    *("configuration*.py", "modeling*.py", "*processing_*.py"),
    "license*",
    "notice*",
    "use_policy*",
)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name.lower(), glob) for glob in _TOKENIZER)


def collect(folder: Location, *, tokenizer_only: bool = False) -> dict[str, Tensor]:
    if not folder.is_dir():
        return {}
    names = folder.names()
    if (templates := folder / "additional_chat_templates").is_dir():
        names += [f"{templates.name}/{name}" for name in templates.names()]
    globs = _TOKENIZER if tokenizer_only else _TOKENIZER + _OTHERS
    files: dict[str, Tensor] = {}
    for name in names:
        if any(fnmatchcase(name.lower(), glob) for glob in globs) and not (folder / name).is_dir():
            (folder / name).refuse_lfs_pointer()
            files[name] = Stored.bytes_of(folder / name)
    return files


def lay_out(files: Mapping[str, Tensor], folder: str = "") -> list[OutputFile]:
    return [OutputFile(folder + name, content) for name, content in sorted(files.items())]
