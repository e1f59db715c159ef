"""Against a hub of our own, which answers as huggingface_hub's source says the real one does."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from support import command, models, plans, servers

import weightferry

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_only_for_tests"
XET_INFO = "application/vnd.xet-fileinfo+json"
WEIGHTS = "model.safetensors"


class Files(servers.Handler):
    """The server behind the signed links. Its `before` may answer a request with a status."""

    def send_file(self, name):
        data = self.server.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{len(data)}"'}
        if "Range" not in self.headers:
            self.server.requests.append(0 if self.command == "HEAD" else len(data))
            return self.answer(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.requests.append(last + 1 - first)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.answer(206, data[first : last + 1], headers)

    def do_GET(self):  # noqa: N802
        _, _, path, query, _ = urlsplit(self.path)
        self.server.tokens.add(self.headers["Authorization"])
        if status := self.server.before(self):
            return self.answer(status)
        if query != f"signature={self.server.signature}":
            return self.answer(403)
        return self.send_file(path[1:])


class Hub(Files):
    """Counts in `resolved` the requests that the real hub counts against its limit."""

    def do_GET(self):  # noqa: N802
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401)
        if status := self.server.before(self):
            return self.answer(status, b"", {"RateLimit": f'"resolvers";r=0;t={self.server.wait}'})
        if path == "/api/models/org/name":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": "org/name", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if (name := path.partition(f"/{COMMIT}/")[2]) not in files:
            return self.answer(404)
        if path.startswith("/api/resolve-cache/"):
            return self.send_file(name)
        self.server.resolved[name] += 1
        if name.endswith(".safetensors"):
            return self.resolve_xet_file(name)
        link = f"/api/resolve-cache/models/org/name/{COMMIT}/{name}"
        return self.answer(307, b"", {"Location": link, "X-Repo-Commit": COMMIT})

    def resolve_xet_file(self, name):
        cdn = self.server.cdn
        headers = {
            "X-Repo-Commit": COMMIT,
            "X-Linked-Size": len(self.server.files[name]),
            "X-Linked-Etag": '"1"',
            "X-Xet-Hash": "0" * 64,
            "X-Xet-Refresh-Route": f"{self.server.url}/api/models/org/name/xet-read-token/main",
        }
        if XET_INFO in self.headers.get("Accept", ""):
            return self.answer(200, b"{}", headers | {"Content-Type": XET_INFO})
        # Another host name for the same loopback: the client follows links within one host.
        link = f"{cdn.url.replace('127.0.0.1', 'localhost')}/{name}?signature={cdn.signature}"
        return self.answer(302, b"", headers | {"Location": link})

    do_HEAD = do_GET  # noqa: N815


def no_fault(request):
    return None


@pytest.fixture
def hub(tmp_path):
    files = models.contents(models.save_tokenizer(plans.save_llama(tmp_path / "model")))
    shared = {"files": files, "before": no_fault}
    with (
        servers.serving(Files, tokens=set(), signature="first", **shared) as cdn,
        servers.serving(Hub, cdn=cdn, resolved=Counter(), wait=1, **shared) as hub,
    ):
        hub.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        yield hub


def expire_links_after(cdn, requests):
    def before(request):
        if len(cdn.requests) >= requests:
            cdn.signature = "second"

    cdn.before = before


def test_inspect_reads_only_headers(hub):
    assert "llama" in command.run("inspect", "hf://org/name", env=hub.environment).stdout
    assert sum(hub.cdn.requests) <= 128 << 10


def test_weights_stream_past_an_expired_link_and_the_token_stays_at_the_hub(hub, tmp_path, out):
    expire_links_after(hub.cdn, 1)  # so that every thread finds the link expired at once
    command.run("convert", "hf://org/name", out, env=hub.environment)
    models.assert_same_weights(tmp_path / "model", out)
    assert hub.resolved[WEIGHTS] == 2
    assert (out / "tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert hub.cdn.signature == "second"
    assert hub.cdn.tokens == {None}
    assert sum(hub.cdn.requests) < 1.05 * len(hub.files["model.safetensors"])
    assert not [*(tmp_path / "home").rglob("*.safetensors")]


def test_a_file_in_the_hub_cache_is_read_there(hub, tmp_path, out):
    snapshot = tmp_path / "home/hub/models--org--name/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(tmp_path / "model/model.safetensors")
    command.run("convert", "hf://org/name", out, env=hub.environment)
    models.assert_same_weights(tmp_path / "model", out)
    assert not hub.cdn.requests
    onto_it = "convert", "hf://org/name", snapshot, "--overwrite"
    assert "a file of the source" in command.run(*onto_it, env=hub.environment, status=2).stderr


def test_a_gated_model_says_how_to_log_in(hub):
    anonymous = hub.environment | {"HF_TOKEN": ""}
    assert (
        "hf auth login" in command.run("inspect", "hf://org/name", env=anonymous, status=2).stderr
    )


def test_each_of_many_shards_is_resolved_once(hub, saved, tmp_path, out):
    weightferry.convert(saved("mixtral"), tmp_path / "shards", max_shard_size="1kB")
    hub.files.clear()
    hub.files.update(models.contents(tmp_path / "shards"))
    command.run("convert", "hf://org/name", out, "--to=megatron", env=hub.environment)
    assert len(hub.resolved) > 40
    assert set(hub.resolved.values()) == {1}


@pytest.mark.parametrize("path", ["/api/models/", WEIGHTS])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, path):
    asked = []

    def limit(request):
        if path in request.path:
            asked.append(time.monotonic())
            return 429 if asked[-1] < asked[0] + hub.wait else None
        return None

    hub.before = limit
    run = command.run("inspect", "hf://org/name", env=hub.environment)
    assert "too many requests. Waiting 2 s" in run.stderr
    assert len(asked) == 2


def test_a_limit_that_lasts_for_hours_is_not_waited_out(hub):
    hub.before, hub.wait = lambda request: 429, 7200
    run = command.run("inspect", "hf://org/name", env=hub.environment, status=2)
    assert "Run the same command later" in run.stderr


def test_a_failed_request_for_a_link_is_retried(hub):
    faults = iter([502])
    hub.before = lambda request: WEIGHTS in request.path and next(faults, None)
    assert "llama" in command.run("inspect", "hf://org/name", env=hub.environment).stdout
    assert not [*faults]


_RECORDING_EACH_SLAB = """
from weightferry.cli import main
from weightferry.engine import journal

journal._ENTRY_SECONDS = 0
main()
"""


def test_a_token_that_is_revoked_in_a_run_keeps_its_work(hub, tmp_path, out):
    arguments = "convert", "hf://org/name", str(out), "--threads=1"
    expire_links_after(hub.cdn, 4)
    hub.before = lambda request: hub.cdn.signature == "second" and 403
    stopped = subprocess.run(
        [sys.executable, "-c", _RECORDING_EACH_SLAB, *arguments],
        env=hub.environment,
        capture_output=True,
        text=True,
    )
    assert stopped.returncode == 2
    assert "hf auth login" in stopped.stderr
    hub.before = no_fault
    assert json.loads(command.run(*arguments, "--json", env=hub.environment).stdout)[
        "resumed_bytes"
    ]
    models.assert_same_weights(tmp_path / "model", out)
