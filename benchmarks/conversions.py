"""Times the routes from one source against copying it."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Measurement, measure, median, prepare, size_of
from benchmarks.peers import PEERS, measure_peer
from benchmarks.routes import Route, Source

WEIGHTFERRY = Path(sys.executable).with_name("weightferry")


class Result(NamedTuple):
    source: Source
    route: Route
    source_bytes: int
    copy_seconds: float  # scaled up where the output is the larger side
    ours: Measurement

    @property
    def name(self):
        return f"{self.source.name} to {self.route.target}"

    @property
    def ratio(self):
        return self.ours.seconds / self.copy_seconds

    @property
    def met(self):
        return self.ratio <= self.route.most_ratio and self.ours.peak_mib <= self.route.most_mib


def original(model, folder):
    """The model as Hugging Face stores it. Only one is kept at a time."""
    if not (path := folder / model).exists():
        shutil.rmtree(folder, ignore_errors=True)
        measure(sys.executable, "-m", "benchmarks.synthetic", model, path)
    return path


def make(source, folder):
    model, path = original(source.model, folder), folder / "source"
    shutil.rmtree(path, ignore_errors=True)
    if source.options.strip() in ("", "--to hf"):
        return model
    measure(WEIGHTFERRY, "convert", model, path, *source.options.split())
    if source.finished_by:
        measure(sys.executable, "-m", f"benchmarks.{source.finished_by}", path)
    return path


def time_routes(source, path, *, runs, cold):
    """The copy and the conversions take turns, so that a drift of the disk hits them all."""
    out, size = path.with_name("out"), size_of(path)
    commands = {"copy": ("sh", "-c", 'cp -r "$0" "$1" && sync', path, out)}
    for route in source.routes:
        options = route.options.format(source=path).split()
        commands[route] = (WEIGHTFERRY, "convert", path, out, *options)
    times, written = {key: [] for key in commands}, {}
    for _ in range(runs):
        for key, command in commands.items():
            prepare(path, out, cold=cold)
            times[key].append(measure(*command))
            written[key] = size_of(out)
    shutil.rmtree(out)
    per_byte = median(times["copy"]).seconds / size
    return [
        Result(source, route, size, per_byte * max(size, written[route]), median(times[route]))
        for route in source.routes
    ]


def time_peer(result, path):
    """The vendor's tool on the same job. It leaves its output in the page cache, unflushed."""
    (name, function), out = result.route.peer, path.with_name("out")
    twin = {"twin": path.with_name(result.source.model)} if function == "to_hf" else {}
    prepare(path, out, cold=False)
    theirs = measure_peer(PEERS[name], function, source=path, destination=out, **twin)
    shutil.rmtree(out)
    return PEERS[name].title, theirs
