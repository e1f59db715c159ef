import argparse
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import chart, conversions, start_up
from benchmarks.conversions import CONDITIONS
from benchmarks.routes import HEADLINE, SOURCES, VARIED
from benchmarks.tables import print_table

CHART = Path(__file__).parents[1] / "docs/speed.svg"
TMPFS = Path("/dev/shm")

_TITLES = (
    *("Route", "Seconds", "Against `cp`", "Against the disk", "CPU (s/GB)"),
    *("MiB", "Read", "Target"),
)
_PEER_TITLES = "Vendor's tool", "Route", "Seconds", "Without imports", "Times ours", "GiB"


def _row(name, result):
    ours, target = result.ours, str(result.route.most_ratio)
    if result.twin_seconds:
        target += f" of a plain move: {result.ratio:.2f}"
    return (
        name,
        f"{ours.seconds:.1f}",
        *(f"{ours.seconds / other:.2f}" for other in (result.copy_seconds, result.disk_seconds)),
        f"{ours.cpu_seconds / max(result.source_bytes, result.output_bytes) * 1e9:.2f}",
        f"{ours.peak_mib:.0f}",
        f"{ours.bytes_read / result.source_bytes:.2f}",
        target if result.met else f"{target}, missed",
    )


def _peer_row(name, result, theirs):
    ratio = theirs.seconds / result.ours.seconds
    numbers = theirs.seconds, theirs.seconds_without_imports, ratio, theirs.peak_mib / 1024
    return theirs.title, name, *(f"{number:.1f}" for number in numbers)


def run_conversions(sources, folder, tmpfs_folder, arguments):
    """Returns the results from a warm cache."""
    warm, peer_rows = [], []

    def rows(source, path, title):
        condition, usual = CONDITIONS[title], title == "warm"
        out = (tmpfs_folder if condition.in_memory else folder) / "out"
        out.parent.mkdir(exist_ok=True)
        routes = (source if usual else source.with_only(VARIED)).routes
        if not routes:
            return
        for result in conversions.time_routes(source, routes, path, out, condition, arguments.runs):
            name = result.name if usual else f"{result.name}, {title}"
            yield _row(name, result)
            if usual:
                warm.append(result)
            if result.route.peer and title in ("warm", "tmpfs") and not arguments.no_peers:
                theirs = conversions.time_peer(result, path, out, condition)
                peer_rows.append(_peer_row(name, result, theirs))

    made = ((source, conversions.make(source, folder)) for source in sources)
    titles = arguments.conditions
    print_table(_TITLES, (row for pair in made for title in titles for row in rows(*pair, title)))
    if peer_rows:
        print_table(_PEER_TITLES, peer_rows)
    return warm


def main():
    names = ["start-up", *(source.name for source in SOURCES)]
    possible = [name for name, how in CONDITIONS.items() if TMPFS.exists() or not how.in_memory]
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("patterns", nargs="*", help=f"globs of: {', '.join(names)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--conditions", nargs="+", choices=possible, default=possible)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--headline", action="store_true", help="only the routes of the chart")
    arguments = parser.parse_args()
    chosen = [name for name in names if any(fnmatch(name, p) for p in arguments.patterns or ["*"])]

    sources = [source for source in SOURCES if source.name in chosen]
    if arguments.headline:
        sources = [kept for source in sources if (kept := source.with_only(HEADLINE)).routes]

    results = []
    folders = [place / f"run-{os.getpid()}" for place in (arguments.folder.absolute(), TMPFS)]
    try:
        if "start-up" in chosen:
            print_table(start_up.TITLES, start_up.rows(folders[0]))
        if sources:
            results = run_conversions(sources, *folders, arguments)
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    shown = [result for result in results if (result.source.name, result.route.target) in HEADLINE]
    if len(shown) == len(HEADLINE):
        CHART.write_text(chart.draw(shown, "Time to convert 3 GB, as a share of copying it"))


main()
