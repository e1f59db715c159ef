"""Conversions that compute: `python -m benchmarks.arithmetic`. Each is timed against a copy."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import measure, median, prepare, size_of
from benchmarks.routes import MODELS

COMMAND = sys.executable, "-m", "weightferry", "convert"
RANK = 16
# The source, and the options. A source other than bfloat16 is made from that with --dtype.
JOBS = {
    "dequantise": ("fp8", "--dtype bfloat16"),
    "quantise": ("bfloat16", "--dtype fp8"),
    "to-float16": ("bfloat16", "--dtype float16"),
    "to-float32": ("bfloat16", "--dtype float32"),
    "from-float16": ("float16", "--dtype bfloat16"),
    "from-float32": ("float32", "--dtype bfloat16"),
    "float32-to-float16": ("float32", "--dtype float16"),
    "merge": ("bfloat16", "--lora"),
}


def write_adapter(folder):
    """For every matrix of every layer. In a process of its own, so that this one stays small."""
    import numpy as np
    from safetensors.numpy import save_file

    import weightferry

    random, tensors = np.random.default_rng(0), {}
    for name, weight in weightferry.open(folder / "bfloat16").weights.items():
        if name.endswith("_proj.weight"):
            rows, columns = weight.shape
            for letter, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
                key = "base_model.model." + name.replace("weight", f"lora_{letter}.weight")
                tensors[key] = random.normal(0, 0.02, shape).astype(np.float32)
    (folder / "lora").mkdir()
    save_file(tensors, folder / "lora/adapter_model.safetensors")
    (folder / "lora/adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 32}))


def time_job(name, folder, runs):
    dtype, options = JOBS[name][0], JOBS[name][1].split()
    source, out = folder / dtype, folder / "out"
    if not source.exists():
        for other in {"fp8", "float16", "float32"}:
            shutil.rmtree(folder / other, ignore_errors=True)
        measure(*COMMAND, folder / "bfloat16", source, "--dtype", dtype)
    if options == ["--lora"]:
        measure(sys.executable, "-m", __spec__.name, "--adapter-in", folder)
        options.append(folder / "lora")
    copies, ours = [], []
    for _ in range(runs):
        prepare(source, out, cold=False)
        copies.append(measure("sh", "-c", 'cp -r "$0" "$1" && sync', source, out))
        prepare(source, out, cold=False)
        ours.append(measure(*COMMAND, source, out, *options))
    copied, run, written = median(copies).seconds, median(ours), size_of(out) / 1e9
    numbers = size_of(source) / 1e9, written, copied, run.seconds, run.seconds / copied
    cells = name, *(f"{n:.2f}" for n in (*numbers, written / run.seconds)), f"{run.peak_mib:.0f}"
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arithmetic")
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--adapter-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.adapter_in:
        write_adapter(arguments.adapter_in)
        return
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")

    folder = arguments.folder.absolute() / f"arithmetic-{os.getpid()}"
    print("| Job | In (GB) | Out (GB) | cp + sync (s) | Ours (s) | Ratio | GB/s out | Peak (MiB) |")
    print("| --- " * 8 + "|")
    try:
        measure(sys.executable, "-m", "benchmarks.synthetic", arguments.model, folder / "bfloat16")
        for name in arguments.jobs or JOBS:
            time_job(name, folder, arguments.runs)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
