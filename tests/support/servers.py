"""Servers on loopback: SeaweedFS for S3, a proxy that delays or breaks requests, and Ray."""

import atexit
import functools
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

WEED = Path(__file__).parents[2] / ".envs/seaweedfs/bin/weed"
NO_WEED = "needs SeaweedFS, which `make test` installs where micromamba is on the PATH"
BUCKET, OPEN_BUCKET = "models", "open"  # the second needs no signature
KEY, SECRET = "weightferry", "only-for-tests"


def s3_environment(endpoint):
    """Static credentials, and nothing from this machine's own settings or its metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def process_group(command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def seaweedfs(folder, *options):
    """Yields a botocore client, whose `meta.endpoint_url` is the server's address."""
    rights = ["Read", "Write", "List"]
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identities = [
        {"name": "tests", "credentials": keys, "actions": ["Admin", *rights]},
        {"name": "anonymous", "actions": [f"{right}:{OPEN_BUCKET}" for right in rights]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(WEED, "server", "-s3", "-dir=.", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-volume.max=200", "-master.volumeSizeLimitMB=1024", "-master.peers=none"),
        *(f"-{name}={port}" for name, port in ports.items()),
        *options,
    ]
    client = botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=Config(retries={"total_max_attempts": 1}),
    )
    log = folder / "log"
    with (
        ExitStack() as litter,
        log.open("w") as out,
        process_group(command, cwd=folder, stdout=out, stderr=out, env={"HOME": str(folder)}),
    ):
        for part in parts:
            left = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            litter.callback(left.unlink, missing_ok=True)
        deadline = time.monotonic() + 120
        for bucket in (BUCKET, OPEN_BUCKET):
            while not _accepts_objects(client, bucket):
                assert time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.2)
        yield client


@functools.cache
def shared_seaweedfs():
    """One for all the tests of a process: it waits 15 s before it takes data."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(seaweedfs(Path(stack.enter_context(tempfile.TemporaryDirectory()))))


def _accepts_objects(client, bucket):
    try:
        with suppress(ClientError):
            client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key="ready", Body=bytes(1 << 16))
    except (BotoCoreError, ClientError):
        return False
    return True


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # as when a client is killed
            super().handle_error(request, client_address)


@contextmanager
def serving(handler, tls=None, **attributes):
    """`tls` is an SSLContext, for a server that speaks HTTPS."""
    with _Server(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        vars(server).update(attributes, url=url, requests=[])
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay(Handler):
    """The server's `before` sees each request. It may wait, or return a status or "cut"."""

    upstream = None

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(body) < int(self.headers.get("Content-Length", 0)):
            return
        self.server.requests.append((self.command, self.path))
        fault = self.server.before(self)
        if isinstance(fault, int):
            self.answer(fault)
            return
        status, content, headers = self.forward(body, dict(self.headers))
        self.close_connection = fault == "cut"
        self.answer(status, content[: len(content) // 2] if fault == "cut" else content, headers)

    def forward(self, body, headers):
        self.upstream = self.upstream or http.client.HTTPConnection(self.server.behind)
        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        kept = {name.title(): value for name, value in response.getheaders()}
        kept.pop("Transfer-Encoding", None)
        return response.status, response.read(), kept

    def finish(self):
        super().finish()
        if self.upstream:
            self.upstream.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815


def proxy(client, handler=Relay):
    behind = client.meta.endpoint_url.removeprefix("http://")
    return serving(handler, behind=behind, before=lambda request: None)


RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(16).hex(),
}

_RAY_CLUSTER = """
import os
import sys

# Ray writes the cluster's address to this folder, whatever its temp_dir, and does not make it.
os.environ["RAY_TMPDIR"] = sys.argv[1]
os.mkdir(f"{sys.argv[1]}/ray")

from ray.cluster_utils import Cluster

quick = {"health_check_period_ms": 500}
small = {"object_store_memory": 80 << 20}
cluster = Cluster()
cluster.add_node(
    num_cpus=0, include_dashboard=False, _system_config=quick, temp_dir=sys.argv[1], **small
)
nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def ray_cluster(home, environment):
    """A head and two workers. Yields the address, and the process id of each worker's raylet."""
    # Without this file, Ray asks the clouds' metadata services, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | RAY_ENVIRONMENT | environment | {"HOME": str(home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short,  # for sockets
        process_group([sys.executable, "-c", _RAY_CLUSTER, short], env=environment, **pipes) as ray,
    ):
        address, *raylets = ray.stdout.readline().split()
        yield address, [*map(int, raylets)]
        ray.communicate(timeout=60)
