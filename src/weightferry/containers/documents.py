"""JSON and YAML files, read within limits and written the same way every time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from weightferry.errors import DamagedError, RefusedError
from weightferry.storage import Location
from weightferry.units import MIB, format_size

Document = dict[str, Any]

MOST_JSON_BYTES = 128 * MIB  # the index of Kimi K2 has 13 MB, Gemma 3's tokenizer 33 MB
MOST_CONFIG_BYTES = 4 * MIB
MOST_JSON_CONTAINERS = 2_500_000  # a tokenizer has a list for each of 500,000 merges
MOST_DEPTH = 64
MOST_AXES = 8  # of a stored tensor
MOST_YAML_VALUES = 200_000  # with aliases expanded

_MEND = "Mend it, or restore it from the original."
_TOO_DEEP = f"it nests deeper than the limit of {MOST_DEPTH} levels"


@contextmanager
def parsing(file: object, what: str) -> Iterator[None]:
    """Turns whatever malformed data provokes inside the block into an error that names the file."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        detail = f"no {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedError(
            file, f"not a valid {what} ({detail[:200] or type(error).__name__})"
        ) from error


def require_shallow(depth: int) -> None:
    """For code that recurses inside `parsing`, which adds the file's name to the error."""
    if depth > MOST_DEPTH:
        raise ValueError(_TOO_DEEP)


def read_json(file: Location, limit: int = MOST_CONFIG_BYTES, depth: int = MOST_DEPTH) -> Document:
    text = file.read_all(limit)
    # Each of these takes 70 bytes once it is read, and only two in the file.
    if text.count(b"[") + text.count(b"{") > MOST_JSON_CONTAINERS:
        problem = f"it is past the limit of {MOST_JSON_CONTAINERS:,} lists and objects"
        raise DamagedError(file, problem, _MEND)
    try:
        document = json.loads(text)
    except ValueError as error:
        raise DamagedError(file, f"not valid JSON ({error})", _MEND) from None
    except RecursionError:
        raise _too_deep(file) from None
    is_config = limit < MOST_JSON_BYTES  # later code recurses into configs, but not into an index
    if is_config and _is_deeper(document, depth):
        raise _too_deep(file)
    return _mapping(document, file)


def _is_deeper(document: object, depth: int) -> bool:
    level = [document]
    for _ in range(depth):
        level = [
            value
            for item in level
            if isinstance(item, dict | list)
            for value in (item.values() if isinstance(item, dict) else item)
        ]
    return bool(level)


def read_yaml(file: Location) -> Document:
    import yaml

    text = file.read_all(MOST_CONFIG_BYTES)
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        _check_yaml_limits(yaml.parse(text, loader), file)
        return _mapping(yaml.load(text, loader), file)
    # PyYAML lets the others through for a value that does not fit its tag, as in `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise DamagedError(file, f"not valid YAML ({problem})", _MEND) from None


def _check_yaml_limits(events: Iterator[Any], file: Location) -> None:
    """Runs before the tree is built: libyaml recurses in C, and aliases multiply."""
    import yaml

    values = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in events:
        values += 1
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor or "", 0)
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _too_deep(file)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor or "", values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        if len(opened) > MOST_DEPTH:
            raise _too_deep(file)
        if values > MOST_YAML_VALUES:
            raise DamagedError(file, f"it has over {MOST_YAML_VALUES:,} values, the limit", _MEND)


def _too_deep(file: Location) -> DamagedError:
    return DamagedError(file, _TOO_DEEP, _MEND)


def _mapping(document: object, file: Location) -> Document:
    if not isinstance(document, dict):
        raise DamagedError(file, "it does not hold a mapping of names to values", _MEND)
    return document


def json_bytes(document: Document, *, sort: bool = True) -> bytes:
    """Indented, unless the spaces alone would take it past the size at which we read a config."""
    compact = json.dumps(document, separators=(",", ":"), sort_keys=sort, ensure_ascii=False)
    if len(compact) < MOST_CONFIG_BYTES:
        text = bytearray()
        for part in json.JSONEncoder(indent=2, sort_keys=sort).iterencode(document):
            text += part.encode()
            if len(text) >= MOST_CONFIG_BYTES:
                break
        else:
            return bytes(text + b"\n")
    return compact.encode(errors="backslashreplace")  # half of a surrogate pair stays an escape


def require_readable(name: str, text: bytes, limit: int = MOST_CONFIG_BYTES) -> bytes:
    """Returns the `text` of a file that we are about to write, if we could read it again."""
    if len(text) > limit:
        raise RefusedError(
            f"The output's {name} would take {format_size(len(text))}, past the limit of "
            f"{format_size(limit)}. Remove the large values from the source's config."
        )
    return text


def yaml_bytes(document: Document) -> bytes:
    import yaml

    # Through JSON, so that tuples become lists and shared values are not written as aliases.
    return yaml.safe_dump(json.loads(json.dumps(document))).encode()
