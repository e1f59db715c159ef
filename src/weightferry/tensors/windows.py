"""Large source ranges that are read once and shared by every slab that needs a part of them.

A slab of a transposed matrix needs a few columns of every source row, and so does a slab of one
tensor-parallel shard. Its neighbours need the other columns. The first slab to ask opens a window
on the whole rows, the threads that want it load it together, and it closes when used up.
Where no neighbour came, as with experts stacked on an inner axis, that array's next windows are
only as wide as the part that was used, until a slab asks for the columns beside one. That never
happens to an array of which one window was used across most of its rows' width.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from weightferry.storage.memory import allocate
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.region import Region
from weightferry.units import MIB

_LOAD_STEP = 4 * MIB
# Beyond this much, a new window first waits for older ones to be used up.
_COMFORTABLE = 128 * MIB

Array = tuple[Region, int, int]  # what all the rows of one stored array have in common


class Rows(NamedTuple):
    """Bytes `left` to `right` of rows `start` to `stop`. Row 0 is at `origin` in the file."""

    region: Region
    origin: int
    pitch: int
    start: int
    stop: int
    left: int
    right: int

    @property
    def array(self) -> Array:
        return self.region, self.origin, self.pitch

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.width

    @property
    def reads_across_gaps(self) -> bool:
        """Whether reading the other columns too is quicker than a read for each row."""
        return self.pitch - self.width <= self.region.file.read_cost and self.pitch <= _LOAD_STEP

    def has_columns_of(self, other: "Rows") -> bool:
        return self.array == other.array and self.left <= other.left and other.right <= self.right

    def goes_on_in(self, other: "Rows") -> bool:
        """Whether `other` has the next columns of the same rows."""
        same_rows = self.array == other.array and self.start == other.start
        return same_rows and self.left <= other.left <= self.right < other.right


ReadRows = Callable[[Rows, Bits], None]


class Window:
    """Rows of a source tensor that are held in memory while slabs take columns from them."""

    def __init__(self, rows: Rows, buffer: Bits) -> None:
        self.rows = rows
        self.buffer = buffer
        self.borrowers = 0
        self.last_turn = 0
        self.untaken = rows.nbytes
        self.used_left, self.used_right = rows.right, rows.left
        self._step = max(1, _LOAD_STEP // (rows.pitch if rows.reads_across_gaps else rows.width))
        self._unclaimed = list(reversed(range(rows.start, rows.stop, self._step)))
        self._unloaded = len(self._unclaimed)
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def load(self, read: ReadRows) -> None:
        """Read the parts that no other thread has claimed, then wait for theirs."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unclaimed or self._error or not self._unloaded)
                if self._error:
                    raise self._error
                if not self._unloaded:
                    return
                first = self._unclaimed.pop()
            part = self.rows._replace(start=first, stop=min(first + self._step, self.rows.stop))
            try:
                read(part, self.buffer[(first - self.rows.start) * part.width :][: part.nbytes])
            except BaseException as error:
                self._error = error
            with self._changed:
                self._unloaded -= 1
                self._changed.notify_all()

    def count_taken(self, nbytes: int) -> None:
        with self._changed:
            self.untaken -= nbytes


class Windows:
    """The windows of one job, which together never hold more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: list[Window] = []
        self._spare: list[Bits] = []  # fresh memory costs as much to fault in as to fill
        self._most_needed = 0
        self._used_widths: dict[Array, int] = {}  # all three by array
        self._widely_used: set[Array] = set()
        self._too_tall: dict[Array, int] = {}
        self._turns = count(1)
        self._active: set[int] = set()
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[int]:
        """Numbers a piece of work. A window that recent turns passed over is not needed again."""
        with self._changed:
            turn = next(self._turns)
            self._active.add(turn)
        try:
            yield turn
        finally:
            with self._changed:
                self._active.remove(turn)
                self._changed.notify_all()

    @contextmanager
    def borrow(self, wanted: Rows, turn: int, read: ReadRows) -> Iterator[Window]:
        """A loaded window with the first of the wanted rows, and as many more as it has."""
        with self._changed:
            while not (window := self._find(wanted) or self._try_to_open(wanted, turn)):
                self._changed.wait()
            window.borrowers += 1
            window.used_left = min(window.used_left, wanted.left)
            window.used_right = max(window.used_right, wanted.right)
            window.last_turn = max(window.last_turn, turn)
        try:
            window.load(read)
            yield window
        finally:
            with self._changed:
                window.borrowers -= 1
                self._changed.notify_all()

    def _find(self, wanted: Rows) -> Window | None:
        for window in self._open:
            rows = window.rows
            if rows.has_columns_of(wanted) and rows.start <= wanted.start < rows.stop:
                return window
        return None

    def _try_to_open(self, wanted: Rows, turn: int) -> Window | None:
        oldest = min(self._active, default=turn)
        idle = sorted((w for w in self._open if not w.borrowers), key=lambda w: w.last_turn)
        if any(window.last_turn == turn and window.rows.goes_on_in(wanted) for window in idle):
            self._used_widths.pop(wanted.array, None)
        for window in list(idle):
            if window.untaken <= 0 or window.last_turn < oldest - 1:
                idle.remove(window)
                self._close(window)
        rows = self._widen(wanted)
        if self._held() + rows.nbytes > min(_COMFORTABLE, self._limit) and self._open:
            if turn > oldest:
                return None
            while idle and self._held() + rows.nbytes > self._limit:
                self._close(idle.pop(0))
            if self._open and self._held() + rows.nbytes > self._limit:
                return None
        self._open.append(Window(rows, self._buffer(rows.nbytes)))
        return self._open[-1]

    def _widen(self, wanted: Rows) -> Rows:
        """Whole rows if they fit, else a stripe; up to where an open window takes over."""
        starts = (w.rows.start for w in self._open if w.rows.has_columns_of(wanted))
        most_rows = max(1, self._limit // wanted.width)
        stop = min(
            [wanted.stop, wanted.start + most_rows, *(s for s in starts if s > wanted.start)]
        )

        def stripe(width: int) -> Rows:
            right = min(wanted.pitch, wanted.left + max(wanted.width, width))
            return wanted._replace(stop=stop, right=right)

        # A slab can begin with the end of a column. Whole rows for that would evict the stripes.
        height = max(wanted.stop - wanted.start, self._too_tall.get(wanted.array, 0))
        if too_tall := height * wanted.pitch > self._limit:
            self._too_tall[wanted.array] = height
        half = self._limit // 2 // height  # which lets the next stripe load meanwhile
        used = None if wanted.array in self._widely_used else self._used_widths.get(wanted.array)
        if used and not stripe(used).reads_across_gaps:
            return stripe(min(used, half))
        if not too_tall:
            return wanted._replace(stop=stop, left=0, right=wanted.pitch)
        # Where each stripe costs a read of the whole rows, the fewest stripes are best.
        return stripe(2 * half) if stripe(2 * half).reads_across_gaps else stripe(half)

    def _held(self) -> int:
        return sum(len(window.buffer) for window in self._open)

    def _close(self, window: Window) -> None:
        array, used = window.rows.array, window.used_right - window.used_left
        if 2 * used > window.rows.pitch:
            self._widely_used.add(array)
        elif 2 * used <= window.rows.width:
            self._used_widths[array] = max(used, self._used_widths.get(array, 0))
        self._open.remove(window)
        self._spare.append(window.buffer)
        del window.buffer  # a past borrower may still refer to the window

    def _buffer(self, nbytes: int) -> Bits:
        """Open and spare buffers together stay within the most that windows have needed."""
        self._most_needed = max(self._most_needed, self._held() + nbytes)
        room = self._most_needed - self._held()
        for index, spare in enumerate(self._spare):
            if nbytes <= len(spare) <= min(2 * nbytes, room):
                return self._spare.pop(index)
        while self._spare and sum(map(len, self._spare)) + nbytes > room:
            del self._spare[0]
        return allocate(nbytes)
