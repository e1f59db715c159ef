"""From a bucket, each read is a request, so views must not make more of them than they need."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from weightferry.storage import LocalPath
from weightferry.tensors import Deferred, DType, Reader, Region, Stored
from weightferry.tensors.padding import MeanRows


class CountedFile(LocalPath):
    def __init__(self, path, values):
        values.tofile(path)
        super().__init__(path)
        self.reads, self.before_read = [], lambda: None
        self.matrix = Stored.at(Region(self, 0, values.nbytes), values.shape, DType.float32)

    def read_scattered(self, pieces):
        self.reads += [offset for offset, _ in pieces]
        self.before_read()
        super().read_scattered(pieces)


def test_a_flat_range_of_a_deferred_tensor_is_one_read(tmp_path):
    values = np.arange(80, dtype=np.float32).reshape(10, 8)
    file = CountedFile(tmp_path / "file", values)
    rows = Deferred(values.shape, DType.float32, lambda: file.matrix).narrow(0, 2, 6)
    out = np.empty(30, DType.float32.bits)
    rows.flatten().fill((3,), out, Reader())
    assert out.tobytes() == values[2:].ravel()[3:33].tobytes()
    assert len(file.reads) == 1


def test_threads_share_out_the_reads_for_the_mean_row(tmp_path):
    values = np.arange(8, dtype=np.float32).repeat(1 << 20).reshape(-1, 1024)  # in 8 blocks
    file = CountedFile(tmp_path / "file", values)
    in_step = threading.Barrier(2, timeout=20)
    file.before_read = lambda: len(file.reads) <= 2 and in_step.wait()
    padding = MeanRows(file.matrix, 1)
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(lambda _: padding.read(), range(2)))
    assert all((row.view(np.float32) == 3.5).all() for row in rows)
    assert len(file.reads) <= 9  # the last block may be read by both


def test_one_half_used_window_does_not_make_all_later_ones_narrow(tmp_path):
    values = np.zeros((3, 200, 16384), np.float32)
    file, reader = CountedFile(tmp_path / "file", values), Reader()

    def take_columns(expert, lefts):
        with reader.windows.turn() as reader.turn:
            for left in lefts:
                file.matrix.fill((expert, 0, left), np.empty((1, 200, 256), np.uint32), reader)

    take_columns(0, [0])
    for _ in range(3):  # no neighbour comes
        take_columns(0, [])
    take_columns(1, [0])
    file.reads.clear()
    take_columns(2, range(0, 16384, 256))
    assert len(file.reads) < 3 * 200


def test_an_array_whose_columns_were_all_used_keeps_whole_rows(tmp_path):
    values = np.zeros((3, 200, 16384), np.float32)
    file, reader = CountedFile(tmp_path / "file", values), Reader()

    def take_columns(expert, left):
        with reader.windows.turn() as reader.turn:
            file.matrix.fill((expert, 0, left), np.empty((1, 200, 256), np.uint32), reader)

    for expert, lefts in enumerate([range(0, 16384, 256), [0]]):
        for left in lefts:
            take_columns(expert, left)
    for _ in range(3):  # no neighbour comes for the second
        with reader.windows.turn():
            pass
    file.reads.clear()
    for left in range(0, 16384, 256):
        take_columns(2, left)
    assert len(file.reads) < 10
