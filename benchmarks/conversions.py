"""Times the routes from one source against copying it."""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import (
    SECONDS_AFTER_COPY,
    Measurement,
    copy_command,
    disk_alone_command,
    measure,
    median,
    prepare,
    size_of,
)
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
    copy_seconds: float  # scaled up where the output is the larger side
    disk_seconds: float  # to write and flush as much as the output from memory
    twin_seconds: float | None  # of the same conversion without quantisation
    ours: Measurement

    @property
    def name(self):
        return f"{self.source.name} to {self.route.target}"

    @property
    def ratio(self):
        """What the route's target is for."""
        return self.ours.seconds / (self.twin_seconds or self.copy_seconds)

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
        module, *arguments = source.finished_by.split()
        measure(sys.executable, "-m", f"benchmarks.{module}", path, *arguments)
    return path


def _command(path, out, options, condition):
    if not condition.api:
        return WEIGHTFERRY, "convert", path, out, *options
    pairs = zip(options[::2], options[1::2], strict=True)
    keywords = {flag[2:]: int(value) if value.isdigit() else value for flag, value in pairs}
    return sys.executable, "-c", _THROUGH_API, path, out, json.dumps(keywords)


def time_routes(source, routes, path, out, condition, runs):
    """The copy, the disk and the conversions take turns, so that a drift hits them all."""
    twin = path.with_name(source.model)
    size, largest = size_of(path), max(size_of(path), size_of(twin))
    commands = {"disk": (path, disk_alone_command(out, largest))}
    for route in routes:
        options = route.options.format(source=path).split()
        commands[route] = path, _command(path, out, options, condition)
        if route.against_twin:
            commands["twin", route] = twin, _command(twin, out, options, condition)
    commands["copy"] = path, copy_command(path, out)
    times, written = {key: [] for key in commands}, {}
    for _ in range(runs):
        for key, (read, command) in commands.items():
            pause = SECONDS_AFTER_COPY if key == "disk" and not condition.in_memory else 0
            room = largest if condition.in_memory or key == "copy" else 0
            prepare(read, out, cold=condition.cold, room=room, pause=pause)
            times[key].append(measure(*command))
            written[key] = size_of(out)
    shutil.rmtree(out)
    seconds = {key: median(found).seconds for key, found in times.items()}
    return [
        Result(
            source,
            route,
            size,
            written[route],
            copy_seconds=seconds["copy"] / size * max(size, written[route]),
            disk_seconds=seconds["disk"] / largest * written[route],
            twin_seconds=seconds.get(("twin", route)),
            ours=median(times[route]),
        )
        for route in routes
    ]


def time_peer(result, path, out, condition):
    """The vendor's tool on the same job."""
    name, function = result.route.peer
    twin = {"twin": path.with_name(result.source.model)} if function == "to_hf" else {}
    prepare(path, out, cold=condition.cold, room=2 * size_of(path))
    theirs = measure_peer(PEERS[name], function, source=path, destination=out, **twin)
    shutil.rmtree(out)
    return theirs
