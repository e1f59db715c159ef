"""Progress on standard error: a bar in a terminal, a plain line every few seconds elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from weightferry.cli.output import say
from weightferry.engine import Progress
from weightferry.units import format_size

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def showing_progress() -> Iterator[Progress]:
    with ExitStack() as stack:
        yield _bar(stack) if sys.stderr.isatty() else _Lines()


def _bar(stack: ExitStack) -> Progress:
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )

    def show(done: int, total: int) -> None:
        if not bar.task_ids:  # not before the first byte: a download draws its own bars
            stack.enter_context(bar).add_task("")
        bar.update(bar.task_ids[0], completed=done, total=total)

    return show


class _Lines:
    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None
        self._last_line = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._start is None:
            self._start, self._last_line = (now, done), now
        elif done == total or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            rate = (done - self._start[1]) / max(now - self._start[0], 1e-6)
            left = timedelta(seconds=round((total - done) / max(rate, 1)))
            self._last_line = now
            say(
                f"{done / total:4.0%}  {format_size(done)} of {format_size(total)}, "
                f"{format_size(rate)}/s, {left} left",
                err=True,
            )
