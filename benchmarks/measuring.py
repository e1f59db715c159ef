"""Measures one command. This process stays small, since a child starts with its parent's RSS."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

# The copy leaves gigabytes of page cache to be freed. A virtual machine then hands them back to
# its host, which slows the disk for whatever is timed next.
SECONDS_AFTER_COPY = 6


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float
    bytes_read: int  # by read calls, from the page cache or the disk; 0 on macOS
    reads: int
    cpu_seconds: float  # of all its threads, in the program and in the kernel


def measure(*command, status=0):
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    counters = {}
    if sys.platform == "linux":
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        lines = Path(f"/proc/{process.pid}/io").read_text().splitlines()
        counters = {name: int(value) for name, value in (line.split(": ") for line in lines)}
    _, ended, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.decode()[-3000:]}")
    peak = usage.ru_maxrss / (1024 if sys.platform == "linux" else 1024**2)
    reads = counters.get("rchar", 0), counters.get("syscr", 0)
    return Measurement(seconds, peak, *reads, usage.ru_utime + usage.ru_stime)


def copy_command(source, out):
    """A real copy, also where the file system could clone, and its flush."""
    flag = "--reflink=never" if sys.platform == "linux" else ""
    return "sh", "-c", f'cp -R {flag} "$0" "$1" && sync', source, out


def disk_alone_command(out, size):
    return sys.executable, "-m", "benchmarks.disk_alone", out, str(size)


def median(measurements):
    """The median time, but the highest peak of all."""
    middle = sorted(measurements)[len(measurements) // 2]
    return middle._replace(
        seconds=statistics.median(run.seconds for run in measurements),
        cpu_seconds=statistics.median(run.cpu_seconds for run in measurements),
        peak_mib=max(run.peak_mib for run in measurements),
    )


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def prepare(source, destination, *, cold, room=0, pause=0):
    """Nothing left to flush, and the source wholly in the page cache, or wholly out of it.

    `room` is the size of an output that will take memory, in the page cache or on tmpfs.
    """
    shutil.rmtree(destination, ignore_errors=True)
    os.sync()
    time.sleep(pause)
    buffer = bytearray(1 << 22)
    for path in files_in(source):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass
    if room:
        touch_memory(room)


def touch_memory(room):
    """A virtual machine hands idle memory back to its host, and is slow to fetch it again.

    Without this, `cp` and the vendors' tools would look several times slower than they are.
    """
    size = min(2 * room + (1 << 30), psutil.virtual_memory().free * 9 // 10)
    measure(sys.executable, "-c", f"b'1' * {size}")
