"""A cache for what several threads want at about the same time."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """The latest results. Of the threads that ask for one at once, only the first computes it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, 0
        self._lock = threading.Lock()
        self._results: OrderedDict[Hashable, tuple[Future[Value], int]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled cache is empty."""
        return Memo, (self._capacity,)

    def get(self, key: Hashable, compute: Callable[[], Value], size: int = 1) -> Value:
        """`size` is how much of the capacity the result takes."""
        with self._lock:
            if first := key not in self._results:
                self._results[key] = Future(), size
                self._held += size
            self._results.move_to_end(key)
            result, _ = self._results[key]
            while self._held > self._capacity and len(self._results) > 1:
                self._held -= self._results.popitem(last=False)[1][1]
        if first:
            try:
                result.set_result(compute())
            except BaseException as error:
                result.set_exception(error)
                self.forget(key)
        return result.result()

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._held -= self._results.pop(key, (None, 0))[1]

    def replace(self, key: Hashable, stale: Value, compute: Callable[[], Value]) -> Value:
        """Of the threads that find one result stale, only the first computes another."""
        with self._lock:
            if known := self._results.get(key):
                result, size = known
                if result.done() and not result.exception() and result.result() is stale:
                    del self._results[key]
                    self._held -= size
        return self.get(key, compute)
