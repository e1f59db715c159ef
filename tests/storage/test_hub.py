"""Against a hub of our own, which sends weights from a second address as the real one does."""

import json
import os
from urllib.parse import unquote, urlsplit

import pytest
from support import command, models, plans, servers

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_only_for_tests"


class Files(servers.Handler):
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
        if len(self.server.requests) == 3:
            self.server.signature = "second"
        if query != f"signature={self.server.signature}":
            return self.answer(403)
        return self.send_file(path[1:])


class Hub(Files):
    def do_GET(self):  # noqa: N802
        path, files, cdn = unquote(urlsplit(self.path).path), self.server.files, self.server.cdn
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401)
        if path == "/api/models/org/name":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": "org/name", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        name = path.removeprefix(f"/org/name/resolve/{COMMIT}/")
        if name.endswith(".safetensors"):
            # Another host name for the same loopback: the client follows links within one host.
            link = f"{cdn.url.replace('127.0.0.1', 'localhost')}/{name}?signature={cdn.signature}"
            linked = {"X-Linked-Size": len(files[name]), "X-Linked-Etag": '"1"'}
            return self.answer(302, b"", {"Location": link, "X-Repo-Commit": COMMIT} | linked)
        return self.send_file(name) if name in files else self.answer(404)

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def hub(tmp_path):
    files = models.contents(models.save_tokenizer(plans.save_llama(tmp_path / "model")))
    with (
        servers.serving(Files, files=files, tokens=set(), signature="first") as cdn,
        servers.serving(Hub, files=files, cdn=cdn) as hub,
    ):
        hub.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        yield hub


def test_inspect_reads_only_headers(hub):
    assert "llama" in command.run("inspect", "hf://org/name", env=hub.environment).stdout
    assert sum(hub.cdn.requests) <= 128 << 10


def test_weights_stream_past_an_expired_link_and_the_token_stays_at_the_hub(hub, tmp_path, out):
    command.run("convert", "hf://org/name", out, env=hub.environment)
    models.assert_same_weights(tmp_path / "model", out)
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
    assert "would remove it" in command.run(*onto_it, env=hub.environment, status=2).stderr


def test_a_gated_model_says_how_to_log_in(hub):
    anonymous = hub.environment | {"HF_TOKEN": ""}
    assert (
        "hf auth login" in command.run("inspect", "hf://org/name", env=anonymous, status=2).stderr
    )
