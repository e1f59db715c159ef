"""The files that a checkpoint's own configs name: code, what that imports, and vocabularies.

Each function returns paths within the checkpoint, which need not exist. No code is run.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from weightferry.side_files.known import MODULES, TOKENIZER_CONFIG

Read = Callable[[str], bytes]  # the content of a path, which is empty if there is no such file

_PROCESSOR_CONFIGS = tuple(
    f"{kind}_config.json" for kind in ("preprocessor", "video_preprocessor", "processor")
)
_ROUTER_CONFIG = "router_config.json"
_NAMES_A_FILE = re.compile(r"\w+_(files?|path|spm)")
_CLASS = re.compile(r"([\w-]+(?:\.[\w-]+)*)\.\w+")  # `org/name--module.Class` lives elsewhere
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]*(\.++)[ \t]*([\w.]*?)[ \t]*\bimport\b[ \t]*(\([^()]*\)|.*)", re.MULTILINE
)
_VOCABULARY_NAMES = re.compile(r"files_names\b[^=\n]{0,80}=\s*\{([^{}]*)\}", re.IGNORECASE)
_QUOTED_VALUE = re.compile(r""":\s*["']([^"'\n]+)["']""")
# What a config names may not be a hidden file, lie outside, or replace a file that we write.
_PLAIN_PATH = re.compile(r"\w[\w.+ -]{0,200}(/\w[\w.+ -]{0,200}){0,8}")
_OF_THE_CHECKPOINT = re.compile(
    r"(config|weightferry|adapter_config|.*\.index)\.json|(pytorch|adapter)_model.*"
    r"|.*\.(safetensors|mdl|yaml)",
    re.IGNORECASE,
)


def by_tokenizer(read: Read) -> set[str]:
    return _by_settings(document(read, TOKENIZER_CONFIG), read)


def by_model(config: object, read: Read) -> set[str]:
    """What the model's `config`, its processors and its sentence-transformers modules name."""
    modules = [module.get("type") for module in _modules(read)]
    names = _code([*_classes(config), *modules], read)
    return names.union(*(_by_settings(document(read, name), read) for name in _PROCESSOR_CONFIGS))


def module_folders(read: Read) -> list[str]:
    """The folders of a sentence-transformers model. A router keeps further modules in its own."""
    folders = _allowed(module.get("path") for module in _modules(read))
    for folder in sorted(folders):
        for name in (_ROUTER_CONFIG, "config.json"):
            folders |= _allowed(f"{folder}/{route}" for route in _routes(read, f"{folder}/{name}"))
    return sorted(folders | _allowed(_routes(read, _ROUTER_CONFIG)))


def _routes(read: Read, name: str) -> Iterable[str]:
    match document(read, name):
        case {"types": dict(routes)}:
            return routes
    return ()


def document(read: Read, name: str) -> Any:
    """None for a damaged file, which is refused later if it is one that we copy."""
    try:
        return json.loads(read(name))
    except (ValueError, RecursionError):
        return None


def _modules(read: Read) -> list[dict[str, Any]]:
    listed = document(read, MODULES)
    return [m for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []


def _by_settings(settings: object, read: Read) -> set[str]:
    if not isinstance(settings, dict):
        return set()
    paths = [value for key, value in settings.items() if _NAMES_A_FILE.fullmatch(key)]
    return _allowed(_strings(paths)) | _code(_classes(settings), read)


def _classes(config: object) -> Iterator[str]:
    """Every class that an `auto_map` or a custom pipeline names, in sub-configs too."""
    pending = [config]
    while pending:
        if isinstance(section := pending.pop(), dict):
            yield from _strings([section.get("auto_map"), section.get("impl")])
            pending += section.values()


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += items
            case dict(items):
                pending += items.values()


def _code(classes: Iterable[object], read: Read) -> set[str]:
    """The modules of these classes, what they import, and the vocabulary files that they name."""
    matches = (_CLASS.fullmatch(name) for name in classes if isinstance(name, str))
    pending = _allowed(match[1].replace(".", "/") + ".py" for match in matches if match)
    code: set[str] = set()
    vocabularies: set[str] = set()
    while pending:
        code.add(name := pending.pop())
        text = read(name).decode("utf-8-sig", errors="replace")
        pending |= _allowed(_imports(name, text)) - code
        for table in _VOCABULARY_NAMES.findall(text):
            vocabularies |= _allowed(_QUOTED_VALUE.findall(table))
    return code | vocabularies


def _imports(name: str, text: str) -> Iterator[str]:
    """Only relative imports reach the checkpoint's files, since its folder is not on the path."""
    for dots, module, members in _RELATIVE_IMPORT.findall(text):
        package = posixpath.join(posixpath.dirname(name), *[".."] * (len(dots) - 1))
        path = posixpath.join(package, *module.split("."))
        inner = re.findall(r"(?:^|[(,])\s*+(\w+)", re.sub("#.*", "", members))
        for stem in (path, *(posixpath.join(path, member) for member in inner)):
            yield posixpath.normpath(stem) + ".py"
            yield posixpath.normpath(posixpath.join(stem, "__init__.py"))


def _allowed(paths: Iterable[object]) -> set[str]:
    """Those that a config may name."""
    texts = (path.removeprefix("./") for path in paths if isinstance(path, str))
    return {t for t in texts if _PLAIN_PATH.fullmatch(t) and not _OF_THE_CHECKPOINT.fullmatch(t)}
