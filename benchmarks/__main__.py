import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import measure, median, prepare, size_of
from benchmarks.peers import PEERS, measure_peer
from benchmarks.routes import ROUTES

WEIGHTFERRY = Path(sys.executable).with_name("weightferry")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def time_against_copy(title, route, source, destination, options, arguments):
    """Copy and conversion take turns, so that a drift of the disk hits both."""
    copies, ours, copy = [], [], arguments.folder / "copy"
    for _ in range(arguments.runs):
        shutil.rmtree(destination, ignore_errors=True)
        prepare(source, copy, cold=arguments.cold)
        copies.append(measure("sh", "-c", 'cp -r "$0" "$1" && sync', source, copy))
        shutil.rmtree(copy)
        prepare(source, destination, cold=arguments.cold)
        ours.append(measure(WEIGHTFERRY, "convert", source, destination, *options))
    copied, run, size = median(copies), median(ours), size_of(source)
    ratio = run.seconds / copied.seconds
    met = ratio <= route.most_ratio and run.peak_mib <= route.most_mib
    print_row(
        title,
        f"{size / 1e9:.1f}",
        f"{copied.seconds:.2f}",
        f"{run.seconds:.2f}",
        f"{ratio:.2f}",
        f"{run.peak_mib:.0f}",
        f"{run.bytes_read / size:.2f}",
        f"{run.bytes_read / max(run.reads, 1) / 1e3:,.0f}",
        f"{route.most_ratio} x, {route.most_mib} MiB: {'met' if met else 'MISSED'}",
    )
    return run


def time_peer(route, source, ours, folder):
    peer, theirs, back = PEERS[route.peer], folder / "theirs", folder / "theirs-back"
    jobs = {
        "to": ("from_hf", source, theirs, {}),
        "from": ("to_hf", theirs, back, {"twin": source}),
    }
    rows = []
    for (way, (function, origin, destination, more)), run in zip(jobs.items(), ours, strict=True):
        prepare(origin, destination, cold=False)
        result = measure_peer(peer, function, source=origin, destination=destination, **more)
        numbers = *result[:2], result.seconds / run.seconds, result.peak_mib / 1024
        rows.append((f"{peer.title}, {way} {route.name}", *(f"{n:.1f}" for n in numbers)))
    shutil.rmtree(theirs)
    shutil.rmtree(back)
    return rows


def time_start_up(title, *command):
    pairs = [(measure(sys.executable, "-c", "import numpy"), measure(*command)) for _ in range(11)]
    numpy, ours = map(median, zip(*pairs, strict=True))
    return (
        title,
        f"{numpy.seconds:.3f}",
        f"{ours.seconds:.3f}",
        f"{ours.seconds / numpy.seconds:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("routes", nargs="*", help=", ".join(route.name for route in ROUTES))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    arguments.folder = folder = arguments.folder.absolute() / f"run-{os.getpid()}"

    peer_rows, start_up_rows = [], []
    print_header(
        *("Route", "GB", "cp + sync (s)", "Ours (s)", "Ratio", "Peak (MiB)"),
        *("Read / size", "Mean read (kB)", "Target"),
    )
    try:
        for route in ROUTES:
            if route.name not in (arguments.routes or [route.name]):
                continue
            source, there, back = folder / route.model, folder / "there", folder / "back"
            if not source.exists():
                shutil.rmtree(folder, ignore_errors=True)
                measure(sys.executable, "-m", "benchmarks.synthetic", route.model, source)
            title, options = f"{route.model}, `{route.options}`", route.options.split()
            if route.restored_by:
                measure(WEIGHTFERRY, "convert", source, there, "--overwrite", *options)
                measure(sys.executable, "-m", f"benchmarks.{route.restored_by}", there)
                time_against_copy(f"`{route.restored_by}` to hf", route, there, back, [], arguments)
                shutil.rmtree(back)
                continue
            ours = [
                time_against_copy(title, route, source, there, options, arguments),
                time_against_copy("and back to hf", route, there, back, [], arguments),
            ]
            shutil.rmtree(back)
            if route is ROUTES[0]:
                for name, place in (("hf", source), (route.name, there)):
                    start_up_rows.append(
                        time_start_up(f"`inspect`, {name}", WEIGHTFERRY, "inspect", place)
                    )
            if route.peer and not arguments.no_peers:
                peer_rows += time_peer(route, source, ours, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)

    for rows, header in (
        (peer_rows, ("Vendor's tool", "Seconds", "Without imports", "Times ours", "Peak (GiB)")),
        (start_up_rows, ("Command", "`import numpy` (s)", "Ours (s)", "Ratio")),
    ):
        if rows:
            print_header(*header)
        for row in rows:
            print_row(*row)


main()
