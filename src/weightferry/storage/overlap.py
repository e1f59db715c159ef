"""Makes several requests at once, where each mostly waits for a network or a drive."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_REQUESTS_AT_ONCE = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def at_once(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))
