"""Times the trainers' checkpoints against copying their weights, and against their own scripts.

The scripts of DeepSpeed and verl need the packages in tests/requirements/trainers.txt.
"""

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measuring import SECONDS_AFTER_COPY, copy_command, measure, size_of, touch_memory
from benchmarks.tables import print_table

# For each kind: its script, that script's package, and our flags for the same output.
_SCRIPTS = {
    "dcp": ("accelerate merge-weights", "accelerate", []),
    "verl": ("verl's model_merger", "verl", []),
    "deepspeed": ("zero_to_fp32", "deepspeed", ["--dtype", "float32"]),
}
_CONVERT = sys.executable, "-m", "weightferry", "convert"
_TITLES = "Source", "Copy (s)", "Ours (s)", "Ratio", "MiB", "Read", "Target"
_SCRIPT_TITLES = "Script", "Seconds", "Without imports", "Times ours", "MiB", "Times ours", "Target"


def _fresh(out, pause=0):
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    measure("sleep", str(pause))


def _verdict(target, met):
    return target if met else f"{target}, missed"


def _compare(kind, model, folder):
    """One row about us, and one about the script if it is installed. The cache is warm."""
    source, out, copy = folder / kind, folder / "out", folder / "copy"
    script, package, flags = _SCRIPTS[kind]
    pause = 0 if model == "tiny" else SECONDS_AFTER_COPY
    measure(sys.executable, "-m", "benchmarks.trainer_files", kind, model, source)
    _fresh(out)
    measure(*_CONVERT, source, out, *flags)  # this brings the weights into the cache
    # ZeRO keeps its weights in the optimizer's files, so it is the output's bytes that are copied.
    weight_bytes = size_of(out)
    measure("sh", "-c", 'cat "$0"/*.safetensors', out)
    touch_memory(weight_bytes)
    copied = measure(*copy_command(out, copy))
    shutil.rmtree(copy)
    _fresh(out, pause)
    ours = measure(*_CONVERT, source, out, *flags)
    ratio, read = ours.seconds / copied.seconds, ours.bytes_read / weight_bytes
    numbers = f"{copied.seconds:.1f} {ours.seconds:.1f} {ratio:.2f} {ours.peak_mib:.0f} {read:.2f}"
    met = ratio <= 1 and ours.peak_mib <= 256 and read <= 1.1
    rows = [(kind, *numbers.split(), _verdict("1.0, 256 MiB, 1.1", met))]

    if find_spec(package):
        _fresh(out, pause)
        touch_memory(2 * weight_bytes)
        theirs = measure(sys.executable, "-m", "benchmarks.trainer_scripts", kind, source, out)
        slower, larger = theirs.seconds / ours.seconds, theirs.peak_mib / ours.peak_mib
        values = theirs.seconds, float((out / "seconds").read_text()), slower
        sizes = f"{theirs.peak_mib:.0f}", f"{larger:.0f}"
        verdict = _verdict("3 and 20", slower >= 3 and larger >= 20)
        rows.append((script, *(f"{value:.1f}" for value in values), *sizes, verdict))
    else:
        rows.append((script, *[""] * 5, f"{package} is not installed"))
    shutil.rmtree(source)
    return rows


def _plan(kind, folder):
    source = folder / f"many-{kind}"
    measure(sys.executable, "-m", "benchmarks.trainer_files", kind, "many", source)
    ours = measure(*_CONVERT, source, folder / "planned", "--dry-run")
    return kind, f"{ours.seconds:.1f}", f"{ours.peak_mib:.0f}", _verdict("10 s", ours.seconds <= 10)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainers")
    parser.add_argument("--model", choices=("3GB", "tiny"), default="3GB")
    parser.add_argument("--only", choices=("speed", "planning"))
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="needs 16 GB free")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute() / f"trainers-{os.getpid()}"
    try:
        if arguments.only != "planning":
            pairs = [_compare(kind, arguments.model, folder) for kind in _SCRIPTS]
            print_table(_TITLES, (ours for ours, _ in pairs))
            print_table(_SCRIPT_TITLES, (theirs for _, theirs in pairs))
        if arguments.only != "speed":
            rows = (_plan(kind, folder) for kind in (*_SCRIPTS, "dcp-safetensors"))
            print_table(("1,024 rank files", "Seconds to plan", "MiB", "Target"), rows)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
