"""`python -m benchmarks.proof`: diff and open against reading once, and the time of check."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import files_in, measure, median, prepare, size_of, touch_memory
from benchmarks.tables import print_table

WEIGHTFERRY = sys.executable, "-m", "weightferry"
_STREAM = "import sys, weightferry\nfor _ in weightferry.open(sys.argv[1]).stream('numpy'): pass"
_TITLES = "Job", "Cache", "`cat` (s)", "Ours (s)", "Ratio", "MiB", "Read"

# The options that make B from A, those of diff, and its exit code.
PAIRS = {
    "megatron": ("--to megatron", "", 0),
    "ranks": ("--to megatron-torch --tp 8 --pp 2", "", 0),
    "cast": ("--dtype float16", "--rtol 0.0005 --atol 3e-8", 0),
    "slip": ("--undo gate-up-swapped", "", 1),
}


def against_cat(title, command, folders, runs, status=0):
    commands = {("cat", *(f for folder in folders for f in files_in(folder))): 0, command: status}
    for cache in ("cold", "warm"):
        times = {command: [] for command in commands}
        for _ in range(runs):
            for command, expected in commands.items():
                for folder in folders:
                    prepare(folder, folder.with_name("nothing"), cold=cache == "cold")
                if cache == "cold":
                    touch_memory(sum(map(size_of, folders)))
                times[command].append(measure(*command, status=expected))
        read, ours = map(median, times.values())
        numbers = read.seconds, ours.seconds, ours.seconds / read.seconds
        share = ours.bytes_read / sum(map(size_of, folders))
        yield title, cache, *(f"{n:.2f}" for n in numbers), f"{ours.peak_mib:.0f}", f"{share:.2f}"


def reading_rows(names, folder, runs):
    a, b = folder / "a", folder / "b"
    measure(sys.executable, "-m", "benchmarks.synthetic", "llama", a)
    for name in names:
        making, options, status = PAIRS[name]
        measure(*WEIGHTFERRY, "convert", a, b, *making.split(), "--overwrite")
        diff = *WEIGHTFERRY, "diff", a, b, *options.split()
        yield from against_cat(f"`diff`, {name}", diff, [a, b], runs, status)
        if name == "megatron":
            stream = sys.executable, "-c", _STREAM, b
            yield from against_cat("`open().stream()`, megatron", stream, [b], runs)


def time_check(folder, tokens, against):
    measure(sys.executable, "-m", "benchmarks.synthetic", "Llama 3 70B, 2 layers", folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = {"type": "Whitespace"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (text := folder / "text.txt").write_text(" ".join(f"w{n}" for n in range(tokens)))
    size = size_of(folder)
    print(f"\ncheck, {tokens} tokens on two layers of a 70B model ({size / 1e9:.1f} GB):")
    versions = {"this version": ()} | (
        {against: ("env", f"PYTHONPATH={against}")} if against else {}
    )
    for title, prefix in versions.items():
        prepare(folder, folder.with_name("nothing"), cold=False)
        # It fails, since its weights are noise.
        run = measure(*prefix, *WEIGHTFERRY, "check", folder, "--text", text, status=1)
        print(
            f"  {title}: {run.seconds:.0f} s, {run.cpu_seconds:.0f} s of CPU, "
            f"{run.peak_mib / 1024:.1f} GiB, {run.bytes_read / size:.2f} x its size read"
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proof")
    parser.add_argument("parts", nargs="*", help=", ".join([*PAIRS, "check"]))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=1024, help="for check")
    parser.add_argument("--against", metavar="SRC", help="also time the check in this src folder")
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    arguments = parser.parse_args()
    parts = arguments.parts or [*PAIRS, "check"]
    folder = arguments.folder.absolute() / f"proof-{os.getpid()}"
    try:
        if names := [name for name in parts if name != "check"]:
            print_table(_TITLES, reading_rows(names, folder, arguments.runs))
            shutil.rmtree(folder)
        if "check" in parts:
            time_check(folder / "large", arguments.tokens, arguments.against)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


main()
