"""Times moving a run with its optimizer state, against copying it. The cache is cold.

A billion parameters are 14 GB, and need 30 GB of disk. Each output is the next row's source.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import SECONDS_AFTER_COPY, copy_command, measure, prepare, size_of
from benchmarks.tables import print_table

_TITLES = "Source", "To", "GB in", "GB out", "Copy (s)", "Ours (s)", "CPU (s)", "Ratio", "MiB"
# The name of the source, and the flags that move it.
_MOVES = (
    ("dp_reshardable, TP 2", "megatron", []),
    ("fully_reshardable", "megatron", ["--pp=2"]),
    ("fully_reshardable", "hf", []),
    ("Trainer", "megatron", ["--dtype=bfloat16"]),
)
_MOST_RATIO, _MOST_MIB = 1.0, 512


def rows(layers, folder):
    source, out, copies = folder / "source", folder / "out", {}
    measure(sys.executable, "-m", "benchmarks.run_files", "llama", str(layers), source)
    for name, to, flags in _MOVES:
        size = f"{size_of(source) / 1e9:.1f}"
        is_new = size not in copies  # sources of one size are copied once
        if is_new:
            prepare(source, out, cold=True, room=size_of(source))
            copies[size] = measure(*copy_command(source, out)).seconds
        prepare(source, out, cold=True, pause=SECONDS_AFTER_COPY * is_new)
        command = "weightferry", "convert", source, out, f"--to={to}", "--training-state", *flags
        ours = measure(sys.executable, "-m", *command)
        ratio = ours.seconds / copies[size]
        numbers = size_of(out) / 1e9, copies[size], ours.seconds, ours.cpu_seconds
        cells = *(f"{n:.1f}" for n in numbers), f"{ratio:.2f}", f"{ours.peak_mib:.0f}"
        is_met = ratio <= _MOST_RATIO and ours.peak_mib <= _MOST_MIB
        yield name, to, size, *cells, f"{_MOST_RATIO}, {_MOST_MIB} MiB" + ", missed" * (not is_met)
        shutil.rmtree(source)
        out.rename(source)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_state")
    parser.add_argument("--layers", type=int, default=14, help="an even number; each is 1 GB")
    parser.add_argument("--folder", type=Path, default=Path(".bench"))
    arguments = parser.parse_args()
    folder = arguments.folder.absolute() / f"training-state-{os.getpid()}"
    try:
        print_table((*_TITLES, "Target"), rows(arguments.layers, folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
