"""Runs the command and signals it from within, after COUNT slabs: stopping.py SIGNAL COUNT ...

Slabs are small and each is recorded, so that a tiny model takes the paths of a large one.
"""

import itertools
import os
import signal
import subprocess
import sys
import time

SLAB = 8192


def command(name, count, *arguments):
    return [sys.executable, __file__, name, str(count), *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def shrink(patch):
    from weightferry.engine import journal
    from weightferry.storage.folder import FolderTarget

    patch(FolderTarget, "slab_size", lambda self, size: SLAB)
    patch(journal, "_ENTRY_BYTES", SLAB)
    patch(journal, "_MOST_UNRECORDED", 3 * SLAB)


def _main(name, count, *arguments):
    from weightferry import cli
    from weightferry.engine.journal import Journal

    calls = itertools.count(1)

    def count_slab(self, task, record=Journal.count):
        record(self, task)
        if next(calls) == int(count):
            os.kill(os.getpid(), getattr(signal, name))
            time.sleep(0.2)  # for the main thread to see it

    shrink(setattr)
    Journal.count = count_slab
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    sys.argv[1:] = arguments
    cli.main()


if __name__ == "__main__":
    _main(*sys.argv[1:])
