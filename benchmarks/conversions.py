"""Times the routes from one source against copying it."""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import SECONDS_AFTER_COPY, Measurement, measure, median, prepare, size_of
from benchmarks.peers import PEERS, measure_peer
from benchmarks.routes import Route, Source

WEIGHTFERRY = Path(sys.executable).with_name("weightferry")
_THROUGH_API = (
    "import sys, json, weightferry; weightferry.convert(*sys.argv[1:3], **json.loads(sys.argv[3]))"
)


class Condition(NamedTuple):
    cold: bool = False  # whether the source is dropped from the page cache
    in_memory: bool = False  # whether the output goes to tmpfs
    api: bool = False


CONDITIONS = {
    "warm": Condition(),
    "cold": Condition(cold=True),
    "tmpfs": Condition(in_memory=True),
    "api": Condition(api=True),
}


class Result(NamedTuple):
    source: Source
    route: Route
    source_bytes: int
    output_bytes: int
    copy_seconds: float  # scaled up where the output is the larger side; or the twin's time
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


def _command(path, out, options, condition):
    if not condition.api:
        return WEIGHTFERRY, "convert", path, out, *options
    pairs = zip(options[::2], options[1::2], strict=True)
    keywords = {flag[2:]: int(value) if value.isdigit() else value for flag, value in pairs}
    return sys.executable, "-c", _THROUGH_API, path, out, json.dumps(keywords)


def time_routes(source, routes, path, out, condition, runs):
    """The copy and the conversions take turns, so that a drift of the disk hits them all."""
    commands = {"copy": (path, ("sh", "-c", 'cp -r "$0" "$1" && sync', path, out))}
    twin = path.with_name(source.model)
    for route in routes:
        options = route.options.format(source=path).split()
        commands[route] = path, _command(path, out, options, condition)
        if route.against_twin:
            commands["twin", route] = twin, _command(twin, out, options, condition)
    size, times, written = size_of(path), {key: [] for key in commands}, {}
    # The tightest target is near what the disk can do, so its routes get more runs.
    tight = [r for r in routes if r.most_ratio < 1 and condition == CONDITIONS["warm"]]
    for turn in [routes] * runs + [tight] * (runs + 1 if tight else 0):
        for key in ("copy", *turn, *(("twin", r) for r in turn if r.against_twin)):
            read, command = commands[key]
            pause = SECONDS_AFTER_COPY if key == turn[0] and not condition.in_memory else 0
            room = max(size, size_of(twin)) if condition.in_memory else 0
            prepare(read, out, cold=condition.cold, room=room, pause=pause)
            times[key].append(measure(*command))
            written[key] = size_of(out)
    shutil.rmtree(out)

    def seconds_to_beat(route):
        if route.against_twin:
            return median(times["twin", route]).seconds
        return median(times["copy"]).seconds / size * max(size, written[route])

    return [
        Result(source, r, size, written[r], seconds_to_beat(r), median(times[r])) for r in routes
    ]


def time_peer(result, path, out, condition):
    """The vendor's tool on the same job."""
    name, function = result.route.peer
    twin = {"twin": path.with_name(result.source.model)} if function == "to_hf" else {}
    prepare(path, out, cold=condition.cold, room=size_of(path) if condition.in_memory else 0)
    theirs = measure_peer(PEERS[name], function, source=path, destination=out, **twin)
    shutil.rmtree(out)
    return theirs
