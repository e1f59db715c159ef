import errno
import fcntl
import os
import random

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from weightferry.storage import disk
from weightferry.storage.memory import allocate

CONTENT = random.Random(0).randbytes(2 * disk.STAGING + 12_345)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "file").write_bytes(CONTENT)
    disk.flush(path)
    return path


def read(path, offset, length):
    buffer = memoryview(bytearray(length + 1))[1:]  # not aligned
    with disk.opened(path, os.O_RDONLY) as descriptor:
        return buffer[: disk.read(descriptor, offset, buffer, set())]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(CONTENT)), st.integers(0, 40).map(lambda count: count * 262_147))
@example(0, len(CONTENT))
@example(4095, disk.STAGING)
@example(4096, disk.STAGING + 1)
@example(disk.STAGING + 1, disk.STAGING + 12_345)
def test_an_uncached_read_gives_the_bytes_up_to_the_end_of_the_file(file, offset, length):
    disk.uncache(file)
    assert read(file, offset, length) == CONTENT[offset : offset + length]


def test_a_file_system_without_direct_reads_is_read_through_the_cache(file, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    disk.uncache(file)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert read(file, 7, disk.STAGING) == CONTENT[7:][: disk.STAGING]


def test_whole_blocks_written_past_the_cache_join_the_rest_written_into_it(tmp_path):
    disk.create(path := tmp_path / "file", len(CONTENT))
    for start in reversed(range(0, len(CONTENT), disk.STAGING)):
        part = CONTENT[start : start + disk.STAGING]
        (slab := allocate(len(part)).data)[:] = part
        disk.write(path, start, slab)
    disk.flush(path)
    disk.uncache(path)
    assert read(path, 0, len(CONTENT)) == CONTENT
