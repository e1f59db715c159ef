"""`python -m benchmarks.buckets`: conversions against `rclone copy`, on one local SeaweedFS."""

import argparse
import http.client
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import measure, prepare, size_of
from benchmarks.tables import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import servers

RCLONE = Path(__file__).parents[1] / ".envs/rclone/bin/rclone"
DELAY_SECONDS = 0.02
ROUTES = "upload", "download", "copy"
_GB_OF_EMBEDDINGS, _GB_OF_A_LAYER = 0.262, 0.122


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    server_cpu_seconds: float
    requests: float
    peak_mib: float


class Server:
    """The running SeaweedFS, and the commands that work on it.

    Each command starts with an empty environment, so it knows no other server or credentials.
    """

    def __init__(self, client, metrics_port, delayed_url):
        self._client, self._metrics_port, self._delayed_url = client, metrics_port, delayed_url

    def rclone(self, *arguments):
        settings = {
            "TYPE": "s3",
            "PROVIDER": "SeaweedFS",
            "ENDPOINT": self._client.meta.endpoint_url,
            "ENV_AUTH": "false",
            "ACCESS_KEY_ID": servers.KEY,
            "SECRET_ACCESS_KEY": servers.SECRET,
        }
        remote = (f"RCLONE_CONFIG_WEED_{name}={value}" for name, value in settings.items())
        return "env", "-i", f"RCLONE_CONFIG={os.devnull}", *remote, RCLONE, *arguments

    def convert(self, *arguments, delayed=False):
        url = self._delayed_url if delayed else self._client.meta.endpoint_url
        environment = servers.s3_environment(url) | {"PYTHONPATH": os.getenv("PYTHONPATH", "")}
        settings = (f"{name}={value}" for name, value in environment.items())
        return "env", "-i", *settings, sys.executable, "-m", "weightferry", "convert", *arguments

    @contextmanager
    def bucket(self, name):
        """SeaweedFS frees its disk at once only when a whole bucket is deleted."""
        self._client.create_bucket(Bucket=name)
        # It makes the files for a bucket's data at the first write, which is not to be timed.
        self._client.put_object(Bucket=name, Key="ready", Body=bytes(1 << 16))
        yield
        self._client.delete_bucket(Bucket=name)

    def cost_of(self, command):
        before = self._counters()
        run = measure(*command)
        spent = (now - then for now, then in zip(self._counters(), before, strict=True))
        return Cost(run.seconds, run.cpu_seconds, *spent, run.peak_mib)

    def _counters(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self._metrics_port)) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()

        def total(name):
            return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", metrics, re.MULTILINE)))

        return total("process_cpu_seconds_total"), total("SeaweedFS_s3_request_total")


def _delay_requests(client, urls):
    with servers.proxy(client) as proxy:
        proxy.before = lambda request: time.sleep(DELAY_SECONDS)
        urls.put(proxy.url)
        threading.Event().wait()


@contextmanager
def serving(folder):
    folder.mkdir()
    (port,) = servers.free_ports(1)
    with servers.seaweedfs(folder, f"-metricsPort={port}") as client:
        # The proxy holds whole bodies. In this process, they would count in each command's peak.
        processes = multiprocessing.get_context("fork")
        urls = processes.Queue()
        proxy = processes.Process(target=_delay_requests, args=(client, urls))
        proxy.start()
        try:
            yield Server(client, port, urls.get())
        finally:
            proxy.kill()


def rows(server, source, out, routes, runs):
    room = size_of(source)
    gigabytes = room / 1e9

    def compare(route, commands, repeats=0):
        """The commands take turns, and each ratio is to the first.

        The first two, rclone's and ours, take `repeats` more turns in each run.
        """
        costs = {name: [] for name in commands}
        for name in ([*commands] + [*commands][:2] * repeats) * runs:
            with server.bucket("out"):
                prepare(source, out, cold=False, room=room)
                costs[name].append(server.cost_of(commands[name]))
        peer = statistics.median(cost.seconds for cost in next(iter(costs.values())))
        for name, found in costs.items():
            cost = Cost(*map(statistics.median, zip(*found, strict=True)))
            yield (
                route,
                name,
                f"{cost.seconds:.1f}",
                f"{cost.seconds / peer:.2f}",
                f"{cost.cpu_seconds / gigabytes:.2f}",
                f"{cost.server_cpu_seconds / gigabytes:.2f}",
                f"{cost.requests:,.0f}",
                f"{max(cost.peak_mib for cost in found):.0f}",
            )

    def ours(origin, destination, to):
        arguments = origin, destination, "--to", *to.split()
        return {
            f"to `{to}`": server.convert(*arguments),
            f"to `{to}`, {DELAY_SECONDS * 1000:.0f} ms away": server.convert(
                *arguments, delayed=True
            ),
        }

    if "upload" in routes:
        peer = {"`rclone copy`": server.rclone("copy", source, "weed:out/model")}
        yield from compare("disk to bucket", peer | ours(source, "s3://out/model", "megatron"))
    if {*routes} == {"upload"}:
        return
    with server.bucket("source"):
        stored, copy = "s3://source/model", server.rclone("copy", "weed:source/model")
        measure(*server.convert(source, stored, "--to=megatron"))
        shutil.rmtree(source)
        if "download" in routes:
            commands = {
                "`rclone copy` plus `sync`": ("sh", "-c", '"$@" && sync', "sh", *copy, out),
                **ours(stored, out, "hf"),
                "to 8 ranks": server.convert(stored, out, "--to=megatron-torch", "--tp=8"),
            }
            # A download is short, so its time varies more.
            yield from compare("bucket to disk", commands, repeats=2)
        if "copy" in routes:
            commands = {
                "`rclone copy --disable copy`": (*copy, "weed:out/model", "--disable=copy"),
                "`rclone copy`, inside the server": (*copy, "weed:out/model"),
                **ours(stored, "s3://out/model", "hf"),
            }
            yield from compare("bucket to bucket", commands)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.buckets")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--gigabytes", type=float, default=3, help="the size of the model")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="needs twice the size")
    arguments = parser.parse_args()
    if not (servers.WEED.exists() and RCLONE.exists()):
        print("\nBuckets were not timed: `make bench` installs SeaweedFS and rclone by micromamba.")
        return
    folder = arguments.folder.absolute() / f"buckets-{os.getpid()}"
    layers = max(1, round((arguments.gigabytes - _GB_OF_EMBEDDINGS) / _GB_OF_A_LAYER))
    try:
        source = folder / "source"
        measure(sys.executable, "-m", "benchmarks.synthetic", "llama", source, str(layers))
        titles = (
            *(f"{size_of(source) / 1e9:.1f} GB, SeaweedFS", "Command", "Seconds", "Ratio"),
            *("CPU (s/GB)", "Server's CPU (s/GB)", "Requests", "Peak (MiB)"),
        )
        with serving(folder / "weed") as server:
            found = rows(server, source, folder / "out", arguments.routes, arguments.runs)
            print_table(titles, found)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
