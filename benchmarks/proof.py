"""`python -m benchmarks.proof`: diff against reading both sides once, and the memory of check."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import files_in, measure, median, prepare, size_of
from benchmarks.routes import MODELS

WEIGHTFERRY = sys.executable, "-m", "weightferry"

# The options that make B from A, those of diff, and its exit code.
PAIRS = {
    "megatron": ("--to megatron", "", 0),
    "ranks": ("--to megatron-torch --tp 8 --pp 2", "", 0),
    "cast": ("--dtype float16", "--rtol 0.0005 --atol 3e-8", 0),
    "slip": ("--undo gate-up-swapped", "", 1),
}
# Two layers of Llama 3 70B, with its embedding and its head. Depth does not add to the memory.
LARGE = MODELS["llama"] | {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
}


def write(settings, folder):
    script = "import sys, json, pathlib, benchmarks.synthetic as s\n"
    script += "s.write(json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]))"
    measure(sys.executable, "-c", script, json.dumps(settings), folder)


def time_diff(name, a, b, arguments):
    making, options, status = PAIRS[name]
    measure(*WEIGHTFERRY, "convert", a, b, *making.split(), "--overwrite")
    commands = {
        ("cat", *files_in(a), *files_in(b)): 0,
        (*WEIGHTFERRY, "diff", a, b, *options.split()): status,
    }
    runs = {command: [] for command in commands}
    for _ in range(arguments.runs):
        for command, expected in commands.items():
            for folder in (a, b):
                prepare(folder, b.with_name("nothing"), cold=arguments.cold)
            runs[command].append(measure(*command, status=expected))
    read, ours = map(median, runs.values())
    size = size_of(a) + size_of(b)
    print(
        f"diff, {name}: {ours.seconds:.2f} s, {ours.seconds / read.seconds:.2f} x `cat` of both "
        f"({size / 1e9:.1f} GB), {ours.peak_mib:.0f} MiB, "
        f"{ours.bytes_read / size:.2f} x their size read",
        flush=True,
    )


def time_check(folder, arguments):
    write(LARGE, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = {"type": "Whitespace"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (text := folder / "text.txt").write_text(" ".join(f"w{n}" for n in range(arguments.tokens)))
    run = measure(*WEIGHTFERRY, "check", folder, "--text", text, status=1)  # its weights are noise
    size = size_of(folder)
    print(
        f"check, {arguments.tokens} tokens on the layers of a 70B model: {run.seconds:.0f} s, "
        f"{run.peak_mib / 1024:.1f} GiB, {run.bytes_read / size:.2f} x its {size / 1e9:.1f} GB read"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proof")
    parser.add_argument("parts", nargs="*", help=", ".join([*PAIRS, "check"]))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32, help="for check")
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--cold", action="store_true", help="drop both sides from the page cache")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute() / f"proof-{os.getpid()}"
    try:
        for part in arguments.parts or [*PAIRS, "check"]:
            if part == "check":
                shutil.rmtree(folder, ignore_errors=True)
                time_check(folder / "large", arguments)
                continue
            if not (folder / "a").exists():
                write(MODELS["llama"], folder / "a")
            time_diff(part, folder / "a", folder / "b", arguments)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


main()
