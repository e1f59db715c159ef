"""`python -m benchmarks.scale`: planning at full size, 16 GB, and the cores alone."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.conversions import make
from benchmarks.measuring import (
    SECONDS_AFTER_COPY,
    copy_command,
    disk_alone_command,
    measure,
    median,
    prepare,
    size_of,
)
from benchmarks.routes import SOURCES
from benchmarks.tables import print_table

WEIGHTFERRY = sys.executable, "-m", "weightferry"
RANKS = "megatron-torch --tp 8 --ep 16"
_BOTH_WAYS = [("hf", "megatron"), ("megatron", "hf")]
PLANS = {
    "Maverick": [*_BOTH_WAYS, ("hf", "nemo"), ("nemo", "hf"), ("hf", RANKS)],
    "Maverick x 10": _BOTH_WAYS,
    "Kimi K2": _BOTH_WAYS,
}
UNSTORED = "llama/hf", "llama/bfloat16", "llama/fp8", "maverick/hf"


def synthesise(model, folder):
    measure(sys.executable, "-m", "benchmarks.synthetic", model, folder)
    return folder


def planning(folder, runs):
    def rows():
        for model, plans in PLANS.items():
            for origin, to in plans:
                if not (source := folder / model / origin).exists():
                    measure(sys.executable, "-m", "benchmarks.hollow", model, source, origin)
                command = "convert", source, folder / "out", "--dry-run", "--to", *to.split()
                run = median([measure(*WEIGHTFERRY, *command) for _ in range(runs)])
                size = f"{size_of(source) / 1e9:,.0f}"
                yield (
                    model,
                    size,
                    f"{origin} to `{to}`",
                    f"{run.seconds:.1f}",
                    f"{run.peak_mib:.0f}",
                )

    print_table(("`--dry-run` of", "GB", "Route", "Seconds", "Peak (MiB)"), rows())


def memory(folder, runs):
    def rows():
        for model in ("llama", "Llama 3 8B"):
            source, out = synthesise(model, folder / "source"), folder / "out"
            size = size_of(source)
            commands = {
                "`cp` plus `sync`": copy_command(source, out),
                "The disk alone": disk_alone_command(out, size),
                **{
                    f"`{limit}`": (*WEIGHTFERRY, "convert", source, out, "--to=megatron", limit)
                    for limit in ("--max-memory=512MiB", "--max-memory=192MiB")
                },
            }
            results = {name: [] for name in commands}
            for _ in range(runs):
                for name, command in commands.items():
                    prepare(source, out, cold=False, room=size, pause=SECONDS_AFTER_COPY)
                    results[name].append(measure(*command))
            shutil.rmtree(folder)
            copied = median(results["`cp` plus `sync`"]).seconds
            for name, run in ((name, median(found)) for name, found in results.items()):
                ratio, peak = f"{run.seconds / copied:.2f}", f"{run.peak_mib:.0f}"
                yield f"{size / 1e9:.0f}", name, f"{run.seconds:.1f}", ratio, peak

    print_table(("GB", "hf to megatron", "Seconds", "Ratio", "Peak (MiB)"), rows())


def cores(folder, runs):
    """What the cores can supply to storage that is quicker than they are."""

    def rows():
        for source in (source for source in SOURCES if source.name in UNSTORED):
            path, out, route = make(source, folder), folder / "out", source.routes[0]
            command = "-m", "benchmarks.unstored", "convert", path, out, *route.options.split()
            results = []
            for _ in range(runs):
                prepare(path, out, cold=False)
                results.append(measure(sys.executable, *command))
            seconds = median(results).seconds
            rate = size_of(out) / seconds / 1e9
            yield f"{source.name} to {route.target}", f"{seconds:.1f}", f"{rate:.2f}"

    print_table(("Route, with nothing stored", "Seconds", "GB/s"), rows())


def main():
    parts = {part.__name__: part for part in (planning, memory, cores)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="needs 33 GB")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute() / f"run-{os.getpid()}"
    for name in arguments.parts or parts:
        try:
            parts[name](folder, arguments.runs)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
