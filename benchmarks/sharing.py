"""Times conversions on XFS in a loop file, where outputs share the blocks of their source.

It needs mkfs.xfs and the right to mount.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import SECONDS_AFTER_COPY, measure, prepare, size_of
from benchmarks.tables import print_table

TITLES = "hf to", "Real copy (s)", "Ours (s)", "Ratio", "New disk", "MiB"


def rows(mount):
    source, out = mount / "source", mount / "out"
    measure(sys.executable, "-m", "benchmarks.synthetic", "llama", source)
    prepare(source, out, cold=False)
    copy = measure("sh", "-c", 'cp -R --reflink=never "$0" "$1" && sync', source, out)
    for to in ("megatron", "nemo", "hf"):
        prepare(source, out, cold=False, pause=SECONDS_AFTER_COPY)
        free = shutil.disk_usage(mount).free
        ours = measure(sys.executable, "-m", "weightferry", "convert", source, out, "--to", to)
        os.sync()
        new = (free - shutil.disk_usage(mount).free) / size_of(out)
        times = f"{copy.seconds:.1f}", f"{ours.seconds:.1f}", f"{ours.seconds / copy.seconds:.2f}"
        yield f"`{to}`", *times, f"{new:.0%}", f"{ours.peak_mib:.0f}"


def main():
    folder = Path(".bench").absolute() / f"sharing-{os.getpid()}"
    (mount := folder / "mount").mkdir(parents=True)
    try:
        with (image := folder / "image").open("wb") as file:
            file.truncate(8 << 30)
        try:
            for command in (["mkfs.xfs", "-q", image], ["mount", "-o", "loop", image, mount]):
                subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            print("\nXFS cannot be mounted here, so sharing was not timed.")
            return
        try:
            print_table(TITLES, rows(mount))
        finally:
            subprocess.run(["umount", mount], check=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
