import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from weightferry.engine.backlog import Backlog

PATIENCE = 30  # seconds, after which a test fails and does not hang


@given(st.integers(0, 5), st.integers(1, 6), st.integers(1, 6), st.integers(0, 60))
def test_every_slab_is_written_once_and_intact_from_few_buffers(room, writers, threads, slabs):
    backlog, written, buffers = Backlog(room, writers), [], {}

    def fill(number):
        buffer = backlog.buffer(8)
        buffers[id(buffer)], buffer[:] = buffer, number
        backlog.add(buffer, lambda: written.append((number, set(buffer.tolist()))))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(slabs)))
    assert sorted(written) == [(number, {number}) for number in range(slabs)]
    assert len(buffers) <= threads + room


def test_filling_goes_on_while_the_storage_is_busy_until_the_room_is_full():
    backlog, busy, free, written = Backlog(2, writers=1), threading.Event(), threading.Event(), []

    def stall():
        busy.set()
        assert free.wait(PATIENCE)

    def add(number):
        backlog.add(backlog.buffer(8), lambda: written.append(number))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(backlog.add, backlog.buffer(8), stall)
        assert busy.wait(PATIENCE)
        add(1)
        add(2)
        assert written == []
        add(3)
        assert written == [1]
        free.set()
        writer.result()
    assert written == [1, 2, 3]
