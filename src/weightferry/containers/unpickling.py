"""Reads a pickle as data. No name in it is imported, so no code in it can run."""

import io
import pickle
from collections import OrderedDict
from typing import Any, ClassVar, Self

from weightferry.containers.documents import parsing
from weightferry.units import MIB

MOST_PICKLE_BYTES = 1024 * MIB  # the `.metadata` of a run on thousands of ranks reaches 100s of MB


class Record:
    """An inert note of an object that a pickle would have built, or a call it would have made.

    Each global becomes a subclass that carries its `module` and `name`. Records hash by identity,
    because a pickle may use one as a key before it gives it a state.
    """

    __slots__ = ("arguments", "items", "state")
    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    items: list[Any]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state = arguments, None
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        if not hasattr(self, "items"):
            self.items = []
        self.items += items

    def add(self, item: Any) -> None:
        self.extend([item])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.add((key, value))

    def __repr__(self) -> str:
        return f"<{self.module}.{self.name}>"


class Persistent(Record):
    """A reference to something outside the pickle. Its one argument is the id."""

    __slots__ = ()


def is_record(value: object, name: str) -> bool:
    return isinstance(value, Record) and value.name == name


_PLAIN_DATA = {("collections", "OrderedDict"): OrderedDict, ("torch", "Size"): tuple}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._classes: dict[tuple[str, str], type] = dict(_PLAIN_DATA)

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in self._classes:
            members = {"__slots__": (), "module": module, "name": name}
            self._classes[module, name] = type("Record", (Record,), members)
        return self._classes[module, name]

    def persistent_load(self, persistent_id: Any) -> Persistent:
        return Persistent(persistent_id)


def unpickle(data: bytes, file: object) -> Any:
    with parsing(file, "pickle"):
        try:
            return _Unpickler(data).load()
        except pickle.UnpicklingError as error:
            raise ValueError(error) from None
