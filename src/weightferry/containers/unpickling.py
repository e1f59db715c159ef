"""Reads a pickle as data. No name in it is imported, so no code in it can run."""

import io
import pickle
import threading
from typing import Any, ClassVar, Self

from weightferry.collection import without_collection
from weightferry.containers import opcodes
from weightferry.containers.documents import parsing, require_shallow
from weightferry.units import KIB, MIB

MOST_PICKLE_BYTES = 1024 * MIB  # the `.metadata` of a run on thousands of ranks reaches 100s of MB
MOST_TUPLE_VALUES = 20_000  # with those of the tuples in it; Python's random state has 625
MOST_GLOBALS = 10_000
MOST_ARGUMENTS = 64  # a call copies them, and takes only five bytes

# A pickle is judged by the memory that the process gains, so only one is read at a time.
_ONE_AT_A_TIME = threading.Lock()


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
        if len(arguments) > MOST_ARGUMENTS:
            raise ValueError(f"a call is past the limit of {MOST_ARGUMENTS} arguments")
        record = object.__new__(cls)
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


def is_record(value: object, *names: str) -> bool:
    return isinstance(value, Record) and value.name in names


class _OrderedDict(dict[Any, Any]):
    """Takes neither arguments, which a pickle could have copied without end, nor attributes."""

    __slots__ = ()

    def __init__(self) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"<OrderedDict of {len(self)}>"  # reprlib would not know to shorten it


class _TupleLimits:
    """Limits the depth and size of tuples. Hashing one visits all that it holds, recursing in C."""

    def __init__(self) -> None:
        # By `id`. Holding the tuple keeps its id from being used again.
        self._nested: dict[int, tuple[int, int, object]] = {}  # depth, count, and the tuple

    def checked(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        depth, count = 1, len(values)
        for value in values:
            if type(value) is tuple:
                inner_depth, inner_count, _ = self._nested.get(id(value)) or (1, len(value), None)
                depth, count = max(depth, inner_depth + 1), count + inner_count
        require_shallow(depth)
        if count > MOST_TUPLE_VALUES:
            raise ValueError(f"a tuple is past the limit of {MOST_TUPLE_VALUES:,} values")
        if depth > 1:
            self._nested[id(values)] = depth, count, values
        return values


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, *, busy: bool) -> None:
        # With a file that it cannot peek into, the unpickler makes a call for each opcode.
        super().__init__(io.BufferedReader(opcodes.Screened(data, busy=busy), 16 * KIB))
        self._tuples = tuples = _TupleLimits()

        def size(values: Any) -> tuple[Any, ...]:
            if type(values) is tuple:
                return values
            if len(values) > MOST_ARGUMENTS:
                raise ValueError(f"a size is past the limit of {MOST_ARGUMENTS} axes")
            return tuples.checked(tuple(values))

        self._globals: dict[tuple[str, str], Any] = {
            ("collections", "OrderedDict"): _OrderedDict,
            ("torch", "Size"): size,
        }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._globals:
            if len(self._globals) > MOST_GLOBALS:
                raise ValueError(f"it names more than the limit of {MOST_GLOBALS:,} classes")
            members = {"__slots__": (), "module": module, "name": name}
            self._globals[module, name] = type("Record", (Record,), members)
        return self._globals[module, name]

    def persistent_load(self, values: Any) -> Any:
        if len(values) == 2 and values[1] == opcodes.PERSISTENT:
            return Persistent(values[0])
        return self._tuples.checked(values)


def unpickle(data: bytes, file: object, *, busy: bool = False) -> Any:
    """`busy` says that other threads take memory meanwhile, which is not held against it."""
    with _ONE_AT_A_TIME, parsing(file, "pickle"), without_collection():
        try:
            return _Unpickler(data, busy=busy).load()
        except pickle.UnpicklingError as error:
            raise ValueError(error) from None
