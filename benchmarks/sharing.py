"""Times conversions on XFS in a loop file, where outputs share the blocks of their source.

It needs mkfs.xfs and the right to mount.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import copy_command, measure, median, prepare, size_of
from benchmarks.tables import print_table

TITLES = "Route", "Real copy (s)", "Ours (s)", "Ratio", "New disk", "MiB"
ROUTES = {
    "hf": ("megatron", "nemo", "cerebras", "megatron-torch", "megatron-torch --tp 8 --pp 2", "hf"),
    "megatron": ("nemo", "hf"),
}
RUNS = 3
CONVERT = sys.executable, "-m", "weightferry", "convert"


def rows(mount):
    out = mount / "out"
    measure(sys.executable, "-m", "benchmarks.synthetic", "llama", mount / "hf")
    measure(*CONVERT, mount / "hf", mount / "megatron", "--to", "megatron")
    room = 2 * size_of(mount / "hf")  # the loop file has a page cache too

    def timed(origin, *command):
        """The median time, and the share of the output that is new on the disk."""
        runs = []
        for _ in range(RUNS):
            prepare(mount / origin, out, cold=False, room=room, pause=2)  # XFS frees blocks late
            free = shutil.disk_usage(mount).free
            runs.append(measure(*command))
        os.sync()
        return median(runs), (free - shutil.disk_usage(mount).free) / size_of(out)

    copy = timed("hf", *copy_command(mount / "hf", out))[0].seconds
    for origin, to in ((origin, to) for origin, targets in ROUTES.items() for to in targets):
        ours, new = timed(origin, *CONVERT, mount / origin, out, "--to", *to.split())
        times = f"{copy:.1f}", f"{ours.seconds:.1f}", f"{ours.seconds / copy:.2f}"
        yield f"`{origin}` to `{to}`", *times, f"{new:.0%}", f"{ours.peak_mib:.0f}"


def main():
    folder = Path(".bench").absolute() / f"sharing-{os.getpid()}"
    (mount := folder / "mount").mkdir(parents=True)
    try:
        with (image := folder / "image").open("wb") as file:
            file.truncate(12 << 30)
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
