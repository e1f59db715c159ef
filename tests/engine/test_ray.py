"""On real Ray clusters, all on loopback."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support import command, models, plans, servers

import weightferry

RANKS = ("--to", "megatron-torch", "--tp", "2")

# Small batches, and a pause at the first result, in which the test can act.
_DRIVER = """
import sys, weightferry
from weightferry.engine import cluster

def progress(done, total):
    if done and not paused:
        paused.append(print(done, total, flush=True))
        input()

paused, cluster._LEAST_BATCH = [], 1 << 20
weightferry.convert(*sys.argv[1:3], "megatron-torch", tp=2, ray=sys.argv[3], progress=progress)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Hugging Face, and the rank files that a local run makes of it."""
    folder = tmp_path_factory.mktemp("model")
    source = plans.save_llama(folder / "hf", vocab_size=16000, num_hidden_layers=3)
    weightferry.convert(source, folder / "ranks", "megatron-torch", tp=2)
    return source, folder / "ranks"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # No bucket is used before a task brings the endpoint.
    keys = servers.s3_environment("http://127.0.0.1:1")
    with servers.ray_cluster(tmp_path_factory.mktemp("home"), keys) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    for name, value in servers.RAY_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def same(first, second):
    return models.contents(first) == models.contents(second)


def drive(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return servers.process_group([sys.executable, "-c", _DRIVER, *arguments], **pipes, **options)


def test_a_flipped_bit_is_caught_though_no_worker_read_the_whole_tensor(model, cluster, tmp_path):
    weightferry.convert(model[0], tmp_path / "dist", "megatron", dtype="float32")
    file = tmp_path / "dist/release/__0_0.distcp"
    with file.open("r+b") as data:
        data.seek(30_000_000)  # in the embedding, which takes two batches
        data.write(b"\1")
    arguments = "convert", tmp_path / "dist", tmp_path / "out", "--ray", cluster[0]
    assert re.search("67,108,864 bytes .* fail their CRC", command.run(*arguments, status=2).stderr)
    assert os.listdir(tmp_path) == ["dist"]


@pytest.mark.skipif(not servers.WEED.exists(), reason=servers.NO_WEED)
def test_workers_share_a_bucket(model, cluster, out):
    client = servers.shared_seaweedfs()
    environment = os.environ | servers.s3_environment(client.meta.endpoint_url)
    there, on_ray = f"s3://{servers.BUCKET}/there", ("--ray", cluster[0])
    command.run("convert", model[0], there, *RANKS, *on_ray, env=environment)
    for name, data in models.contents(model[1]).items():
        stored = client.get_object(Bucket=servers.BUCKET, Key=f"there/{name}")["Body"].read()
        assert (stored == data) is True, name
    command.run("convert", there, out, *on_ray, env=environment)
    models.assert_same_weights(model[0], out)


def test_a_local_run_carries_on_from_a_killed_driver(model, cluster, out):
    with drive(model[0], out, cluster[0]) as driver:
        done = int(driver.stdout.readline().split()[0])
    report = command.run("convert", model[0], out, *RANKS, "--json")
    assert json.loads(report.stdout)["resumed_bytes"] == done
    assert same(out, model[1])
    assert os.listdir(out.parent) == ["out"]


def test_a_lost_node_has_its_part_redone(model, cluster, out):
    address, raylets = cluster
    node = psutil.Process(raylets[0])
    with drive(model[0], out, address) as driver:
        done, total = map(int, driver.stdout.readline().split())
        for process in [node, *node.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)
        driver.communicate("\n", timeout=120)
    assert done < total / 2
    assert driver.returncode == 0
    assert same(out, model[1])


@pytest.mark.skipif(sys.platform != "linux", reason="macOS shows sockets only to root")
def test_ray_local_listens_on_loopback_and_leaves_no_process(model, out):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with drive(model[0], out, "local", env=plain) as driver:
        driver.stdout.readline()
        family = psutil.Process(driver.pid).children(recursive=True)
        ours = {driver.pid, *(process.pid for process in family)}
        sockets = [socket for socket in psutil.net_connections() if socket.pid in ours]
        driver.communicate("\n", timeout=120)
        alive = psutil.wait_procs(family, timeout=20)[1]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} - {"::1"} == {"127.0.0.1"}
    assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]
    assert same(out, model[1])


def test_a_cluster_that_is_not_there_is_refused_at_once(model, out):
    address = f"127.0.0.1:{servers.free_ports(1)[0]}"
    with pytest.raises(weightferry.UsageError, match="running head node"):
        weightferry.convert(model[0], out, ray=address)
    assert not os.listdir(out.parent)
