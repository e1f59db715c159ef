"""Reading and writing one file as fast as the disk allows, on Linux and macOS."""

import errno
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from weightferry.storage.memory import allocate
from weightferry.units import BLOCK, KIB, MIB, round_up

STAGING = 4 * MIB  # what a thread holds for its direct reads

_LEAST_DIRECT_READ = 256 * KIB  # smaller reads gain more from the kernel's read-ahead
_STRETCH = 64 * MIB
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
# conda builds Python against old headers, so it has neither of these names.
_RWF_NOWAIT: int = getattr(os, "RWF_NOWAIT", 0)
_F_GET_SEALS, _FICLONERANGE = 1034, 0x4020940D  # as on x86 and ARM

# The kernel lets one thread at a time write a file's cached pages, and the others spin. Here they
# sleep, and leave their cores to the threads that are filling slabs.
_WRITE_LOCKS = [threading.Lock() for _ in range(64)]
_idle_staging: list[NDArray[np.uint8]] = []


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def read(descriptor: int, offset: int, buffer: memoryview, uncached: set[int]) -> int:
    """Fill `buffer`, unless the file ends first. Returns the number of bytes read.

    What is not in the page cache is read past it. That is quicker, and a terabyte of weights
    then evicts nothing. Asking whether a page is cached costs a read from the drive when it is not,
    so `uncached` remembers the stretches of the file where that was the answer.
    """
    done, middle = 0, offset + len(buffer) // 2
    if len(buffer) >= _LEAST_DIRECT_READ and (
        middle // _STRETCH in uncached or _is_uncached(descriptor, middle)
    ):
        uncached.add(middle // _STRETCH)
        with _where_supported():
            done = _read_directly(descriptor, offset, buffer)
    while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
        done += count
    return done


def _is_uncached(descriptor: int, offset: int) -> bool:
    """False on network file systems, which do not tell, so their own read-ahead stays in use."""
    if _RWF_NOWAIT:
        try:
            os.preadv(descriptor, [bytearray(1)], offset, _RWF_NOWAIT)
        except OSError as error:
            return error.errno == errno.EAGAIN
    return False


def _read_directly(descriptor: int, offset: int, buffer: memoryview) -> int:
    """Read through a staging buffer, since a direct read needs whole blocks and aligned memory."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)
    try:
        staging = _idle_staging.pop()
    except IndexError:
        staging = allocate(STAGING + BLOCK)
    skip, done = offset % BLOCK, 0
    try:
        while wanted := min(STAGING, len(buffer) - done):
            blocks = staging[: round_up(skip + wanted, BLOCK)]
            if os.preadv(descriptor, [blocks.data], offset + done - skip) < skip + wanted:
                break
            # NumPy lets other threads run while it copies, and a memoryview does not.
            np.frombuffer(buffer, np.uint8, wanted, done)[:] = blocks[skip : skip + wanted]
            done += wanted
    finally:
        _idle_staging.append(staging)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return done


def create(path: Path, size: int, *, reserve: bool = True) -> None:
    """Make a file of its final size: writes that extend a file wait for each other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        os.ftruncate(descriptor, size)
        # On tmpfs, reserving a file zeroes all its pages, on one core.
        if sys.platform == "linux" and size and reserve and not _in_memory(descriptor):
            _reserve(descriptor, size)


def _reserve(descriptor: int, size: int) -> None:
    """Allocate the file's blocks. This only helps speed, so it does not matter if it fails."""
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        # Not os.posix_fallocate: on NFS 3 and Lustre, glibc emulates that by writing every block.
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _in_memory(descriptor: int) -> bool:
    """Whether the file is on tmpfs, whose files alone have seals."""
    with _where_supported():
        return sys.platform == "linux" and fcntl.fcntl(descriptor, _F_GET_SEALS) >= 0
    return False


def write(path: Path, offset: int, data: memoryview) -> None:
    """Write whole blocks past the page cache where the file system allows, and the rest into it."""
    direct = len(data) - len(data) % BLOCK
    if _O_DIRECT and direct:
        with _where_supported(), opened(path, os.O_WRONLY | _O_DIRECT) as descriptor:
            if not _in_memory(descriptor):  # tmpfs accepts the flag, but writes cached pages
                _write_all(descriptor, offset, data[:direct])
                offset, data = offset + direct, data[direct:]
    if data:
        with _WRITE_LOCKS[hash(path) % len(_WRITE_LOCKS)], opened(path, os.O_WRONLY) as descriptor:
            _write_all(descriptor, offset, data)


def clone(source: int, source_offset: int, target: int, offset: int, size: int) -> bool:
    """Make whole blocks of two open files the same blocks, if the file system can.

    Not `copy_file_range`, which would make a slow copy where it cannot.
    """
    if sys.platform != "linux":
        return False
    try:
        fcntl.ioctl(target, _FICLONERANGE, struct.pack("qQQQ", source, source_offset, size, offset))
    except OSError:
        return False  # writing the bytes will work, or will say what is wrong
    return True


def _write_all(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        offset, data = offset + count, data[count:]


def flush(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power loss."""
    with opened(path, os.O_RDONLY) as descriptor, _where_supported():
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def uncache(path: Path) -> None:
    """Make the next read of a flushed file come from the disk."""
    if hasattr(os, "posix_fadvise"):
        with opened(path, os.O_RDONLY) as descriptor, _where_supported():
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
