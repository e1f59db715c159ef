import argparse
import os
import shutil
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import chart, conversions
from benchmarks.conversions import WEIGHTFERRY
from benchmarks.measuring import measure, median
from benchmarks.routes import SOURCES

CHART = Path(__file__).parents[1] / "docs/speed.svg"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_result(result):
    ours = result.ours
    print_row(
        result.name,
        *(f"{seconds:.1f}" for seconds in (result.copy_seconds, ours.seconds)),
        f"{result.ratio:.2f}",
        f"{ours.peak_mib:.0f}",
        f"{ours.bytes_read / result.source_bytes:.2f}",
        f"{ours.bytes_read / max(ours.reads, 1) / 1e3:,.0f}",
        f"{result.route.most_ratio}{'' if result.met else ', missed'}",
    )


def run_conversions(sources, folder, arguments):
    results, peers = [], []
    print_header("Route", "Copy (s)", "Ours (s)", "Ratio", "MiB", "Read", "kB a read", "Target")
    for source in sources:
        path = conversions.make(source, folder)
        for result in conversions.time_routes(
            source, path, runs=arguments.runs, cold=arguments.cold
        ):
            print_result(result)
            results.append(result)
            if result.route.peer and not arguments.no_peers:
                peers.append((result, *conversions.time_peer(result, path)))
    if peers:
        print_header("Vendor's tool", "Route", "Seconds", "Without imports", "Times ours", "GiB")
    for result, title, theirs in peers:
        numbers = *theirs[:2], theirs.seconds / result.ours.seconds, theirs.peak_mib / 1024
        print_row(title, result.name, *(f"{number:.1f}" for number in numbers))
    return results


def run_start_up(folder):
    tiny, out = conversions.original("tiny", folder), folder / "out"
    api = sys.executable, "-c"
    commands = {
        "`convert`, tiny model": (
            WEIGHTFERRY,
            "convert",
            tiny,
            out,
            "--to",
            "megatron",
            "--overwrite",
        ),
        "`inspect`, hf": (WEIGHTFERRY, "inspect", tiny),
        "`inspect`, megatron": (WEIGHTFERRY, "inspect", out),
        "`diff`, tiny models": (WEIGHTFERRY, "diff", tiny, out),
        "`weightferry.open`": (
            *api,
            "import sys, weightferry as w; w.open(sys.argv[1]).weights",
            out,
        ),
        "`weightferry.convert`": (
            *api,
            "import sys, weightferry as w; w.convert(*sys.argv[1:], overwrite=True)",
            out,
            folder / "back",
        ),
    }
    print_header("Command", "`import numpy` (s)", "Ours (s)", "Ratio")
    for title, command in commands.items():
        pairs = [(measure(*api, "import numpy"), measure(*command)) for _ in range(11)]
        numpy, ours = (median(runs).seconds for runs in zip(*pairs, strict=True))
        print_row(title, f"{numpy:.2f}", f"{ours:.2f}", f"{ours / numpy:.1f}")


def main():
    names = ["start-up", *(source.name for source in SOURCES)]
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("patterns", nargs="*", help=f"globs of: {', '.join(names)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    chosen = [name for name in names if any(fnmatch(name, p) for p in arguments.patterns or ["*"])]

    folder = arguments.folder.absolute() / f"run-{os.getpid()}"
    try:
        if "start-up" in chosen:
            run_start_up(folder)
        if sources := [source for source in SOURCES if source.name in chosen]:
            results = run_conversions(sources, folder, arguments)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if not arguments.patterns:
        shown = [
            r
            for r in results
            if r.source.model != "llama" or "hf" in (r.source.stored_as, r.route.target)
        ]
        CHART.write_text(chart.draw(shown, "Time to convert 3 GB, as a share of copying it"))


main()
