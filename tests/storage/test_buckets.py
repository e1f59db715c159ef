"""Against SeaweedFS, a real S3 server, through a proxy. What it holds is judged with botocore."""

import json
import os
import re
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import command, models, plans, samples, servers, stopping
from support.servers import BUCKET, OPEN_BUCKET

import weightferry
from weightferry import DamagedError, StorageError, UsageError, convert
from weightferry.errors import Preempted
from weightferry.storage import bucket_client, lease, open_target

pytestmark = pytest.mark.skipif(not servers.WEED.exists(), reason=servers.NO_WEED)
MIB = 1 << 20
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def client():
    return servers.shared_seaweedfs()


@pytest.fixture(autouse=True)
def proxy(client, monkeypatch):
    with servers.proxy(client) as proxy:
        for name, value in servers.s3_environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
        bucket_client.connect.cache_clear()
        yield proxy


class Place:
    def __init__(self, client, name="out", bucket=BUCKET, scheme="s3"):
        self._client, self._bucket, self.prefix = client, bucket, f"{uuid.uuid4().hex}/{name}/"
        self.address = f"{scheme}://{bucket}/{self.prefix}"

    def put(self, files):
        for name, data in files.items():
            self._client.put_object(Bucket=self._bucket, Key=self.prefix + name, Body=data)
        return self.address

    def contents(self):
        listed = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self.prefix)
        keys = [item["Key"] for item in listed.get("Contents", ()) if item["Key"][-1] != "/"]
        bodies = (self._client.get_object(Bucket=self._bucket, Key=key)["Body"] for key in keys)
        return {k.removeprefix(self.prefix): b.read() for k, b in zip(keys, bodies, strict=True)}

    def visible(self):
        return {k: v for k, v in self.contents().items() if not k.startswith(".weightferry")}

    def assert_holds(self, expected):
        found = self.contents()
        assert sorted(found) == sorted(expected)
        assert [name for name in found if found[name] != expected[name]] == []
        uploads = self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=self.prefix)
        assert not uploads.get("Uploads")


@pytest.fixture
def place(client):
    return Place(client)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model of six parts, and what a local run makes of it."""
    folder = tmp_path_factory.mktemp("large")
    convert(plans.save_llama(folder / "hf"), folder / "megatron", "megatron")
    return folder / "hf", models.contents(folder / "megatron")


def local(source, out, *arguments, **options):
    convert(source, out, *arguments, **options)
    return models.contents(out)


def preempt(done, total):
    if done > total / 2:
        raise Preempted


def test_bucket_to_bucket_gives_the_bytes_of_a_local_run(client, large, proxy):
    source, expected = large
    there = Place(client, "é t+e%20#1")
    convert(Place(client).put(models.contents(source)), there.address, "megatron")
    there.assert_holds(expected)
    assert sum("partNumber" in path for _, path in proxy.requests) > len(expected)
    completed = [path for verb, path in proxy.requests if verb == "POST" and "uploadId" in path]
    assert TRACKER in completed[-1]


@pytest.mark.parametrize(
    "options", [{"to": "megatron"}, {"to": "megatron-torch", "tp": 2, "pp": 2}]
)
def test_hundreds_of_small_chunks_take_few_requests(saved, place, tmp_path, proxy, options):
    address = place.put(local(saved("mixtral"), tmp_path / "there", **options))
    assert local(address, tmp_path / "back") == local(tmp_path / "there", tmp_path / "expected")
    assert len(proxy.requests) < 50


def test_shards_are_read_at_once(saved, place, tmp_path, proxy):
    address = place.put(local(saved("llama"), tmp_path / "shards", max_shard_size="30kB"))
    together = threading.Barrier(4, timeout=20)
    proxy.before = lambda r: re.search("-0000[1-4]-of", r.path) and together.wait() * 0.0
    assert weightferry.open(address).parameters == weightferry.open(saved("llama")).parameters
    assert not together.broken


def test_a_single_file_can_be_the_source(llama, place, out):
    convert(place.put(models.contents(llama)) + "model.safetensors", out)
    models.assert_same_weights(llama, out)


def test_an_empty_file_travels(llama, place, out):
    (llama / "LICENSE").touch()
    convert(llama, place.address)
    place.assert_holds(local(llama, out))


def test_failed_and_cut_requests_are_retried(client, large, place, proxy):
    source, expected = large
    address, faults = Place(client).put(models.contents(source)), {}

    def flaky(request):
        kind = request.command, "Range" in request.headers, "partNumber=2" in request.path
        big = kind[1] and not request.headers["Range"].startswith("bytes=0-")
        return next(faults.setdefault((kind, big), iter(["cut", 503] if big else [503])), None)

    proxy.before = flaky
    convert(address, place.address, "megatron")
    place.assert_holds(expected)
    assert {kind[0] for kind, _ in faults} >= {"GET", "PUT", "POST"}


def test_after_a_kill_only_the_missing_parts_are_sent(large, place, proxy):
    source, expected = large
    arguments = "convert", source, place.address, "--to=megatron", "--threads=1"
    assert stopping.run("SIGKILL", 3, *arguments).returncode == -signal.SIGKILL
    assert not place.visible()
    proxy.requests.clear()
    assert convert(source, place.address, "megatron").resumed_bytes == 24 * MIB
    assert not [path for _, path in proxy.requests if re.search(r"distcp.*partNumber=[123]", path)]
    place.assert_holds(expected)


def test_another_option_starts_afresh_and_aborts_the_old_uploads(large, place, out):
    with pytest.raises(Preempted):
        convert(large[0], place.address, "megatron", progress=preempt, threads=1)
    assert place.contents()
    assert not convert(large[0], place.address).resumed_bytes
    place.assert_holds(local(large[0], out))


def test_uploads_that_lapsed_start_afresh(client, large, place):
    with pytest.raises(Preempted):
        convert(large[0], place.address, "megatron", progress=preempt, threads=1)
    for upload in client.list_multipart_uploads(Bucket=BUCKET, Prefix=place.prefix)["Uploads"]:
        client.abort_multipart_upload(Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])
    assert not convert(large[0], place.address, "megatron").resumed_bytes
    place.assert_holds(large[1])


@pytest.mark.parametrize(
    "old", [{}, {TRACKER: b"old", "release/common.pt": b"old", "model.safetensors": b"old"}]
)
def test_an_outage_during_the_commit_is_finished_by_the_next_run(
    llama, place, out, proxy, monkeypatch, old
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    place.put(old)
    proxy.before = lambda r: 503 if r.command == "POST" and ".metadata?uploadId" in r.path else None
    with pytest.raises(StorageError, match="same command to carry on"):
        convert(llama, place.address, "megatron", overwrite=bool(old))
    assert TRACKER not in place.visible()
    proxy.before = lambda request: None
    report = convert(llama, place.address, "megatron", overwrite=bool(old))
    assert report.resumed_bytes == report.bytes
    place.assert_holds(local(llama, out, "megatron"))


def test_ctrl_c_keeps_the_old_output_and_leaves_no_upload(llama, place):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    old = {"model.safetensors": b"old", "notes/mine": b"mine"}
    with pytest.raises(UsageError, match=r"not empty.*--overwrite"):
        convert(llama, place.put(old))
    with pytest.raises(KeyboardInterrupt):
        convert(llama, place.address, overwrite=True, progress=interrupt)
    place.assert_holds(old)


def test_overwrite_spares_the_source_and_a_neighbour_with_a_longer_name(client, llama, place, out):
    address = place.put(models.contents(llama))
    for destination in (address, address.removesuffix("out/")):
        with pytest.raises(UsageError, match="a file of the source"):
            convert(address, destination, "megatron", overwrite=True)
    convert(address, address.removesuffix("t/"), overwrite=True)
    place.assert_holds(models.contents(llama))


def test_a_second_run_is_refused(llama, place, out):
    writing, refused = threading.Event(), threading.Event()

    def hold(done, total):
        writing.set()
        refused.wait(60)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(convert, llama, place.address, progress=hold)
        writing.wait(60)
        try:
            with pytest.raises(UsageError, match="Another weightferry"):
                convert(llama, place.address, "megatron", overwrite=True)
        finally:
            refused.set()
        first.result()
    place.assert_holds(local(llama, out))


def test_a_run_that_lost_its_lease_cannot_commit(llama, place, out, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda self: None)  # as if it were frozen

    def start_another(done, total):
        if done == total:
            convert(llama, place.address)

    with pytest.raises(UsageError, match="Another weightferry"):
        convert(llama, place.address, "megatron", overwrite=True, progress=start_another)
    place.assert_holds(local(llama, out))


def test_a_source_replaced_during_the_run_is_refused(large, place, out):
    files = models.contents(large[0])
    changed = {"model.safetensors": files["model.safetensors"][:-1] + b"\xff"}
    with pytest.raises(DamagedError, match="changed while it was being read"):
        convert(place.put(files), out, progress=lambda done, _: done or place.put(changed))
    assert not out.exists()


def test_every_iteration_from_bucket_to_bucket(client, llama, place, out):
    step = {k.removeprefix("release/"): v for k, v in local(llama, out, "megatron").items()}
    files = {f"iter_000000{n}/{name}": data for n in (1, 2) for name, data in step.items()}
    run = Place(client).put(files | {TRACKER: b"2"})
    assert convert(run, place.address, iteration="all").files.keys() == place.contents().keys()
    assert not convert(run, place.address, iteration="all").files


def test_a_profile_gives_credentials_and_none_reads_a_public_bucket(client, llama, tmp_path):
    private = Place(client).put(models.contents(llama))
    public = Place(client, bucket=OPEN_BUCKET).put(models.contents(llama))
    bare = {k: v for k, v in os.environ.items() if "ACCESS_KEY" not in k}
    command.run("inspect", public, env=bare)
    assert "AWS_PROFILE" in command.run("inspect", private, env=bare, status=2).stderr
    keys = f"aws_access_key_id={servers.KEY}\naws_secret_access_key={servers.SECRET}\n"
    (tmp_path / "keys").write_text(f"[work]\n{keys}")
    profile = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_PROFILE": "work"}
    command.run("inspect", private, env=bare | profile)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://absent/model", "no bucket s3://absent"),
        (f"S3://{BUCKET}/absent", "does not exist"),
        ("s3://", "s3://BUCKET/FOLDER"),
        (f"s3://{BUCKET}/a/../b", "s3://BUCKET/FOLDER"),
        ("ftp://127.0.0.1/model", "s3://, gs:// or az://"),
    ],
)
def test_a_wrong_address_is_explained(address, message):
    with pytest.raises(weightferry.WeightferryError, match=message):
        weightferry.open(address)


@pytest.mark.parametrize("size", [1, 80 * 10**9, 10**12, 5 << 40])
def test_parts_keep_within_the_limits_of_s3(place, size):
    part = open_target(place.address, overwrite=False, sources=()).slab_size(size)
    assert 5 * MIB <= part <= 5 << 30
    assert part * 10_000 >= size


class Google(servers.Relay):
    """Google's XML API is S3's, but for its tokens and its way to say "only if unchanged"."""

    def forward(self, body, headers):
        headers = {name.lower(): value for name, value in headers.items()}
        if self.path == "/token":
            return 200, json.dumps({"access_token": "granted", "expires_in": 3600}).encode(), {}
        if headers.pop("authorization", None) != "Bearer granted":
            return 401, b"", {}
        if generation := headers.pop("x-goog-if-generation-match", None):
            headers |= {"if-none-match": "*"} if generation == "0" else {"if-match": generation}
        status, content, answer = super().forward(body, headers)
        return status, content, answer | {"x-goog-generation": answer.get("Etag", "1")}


def test_google_storage_with_default_credentials(client, large, tmp_path, monkeypatch):
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()
    )
    source, there = (Place(client, bucket=OPEN_BUCKET, scheme="gs") for _ in range(2))
    with servers.proxy(client, Google) as google:
        account = {"type": "service_account", "client_email": "tests", "project_id": "tests"}
        account |= {"private_key": key.decode(), "token_uri": f"{google.url}/token"}
        (tmp_path / "key.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", google.url)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        convert(source.put(models.contents(large[0])), there.address, "megatron")
    there.assert_holds(large[1])


def test_a_model_of_no_known_family_goes_there_and_back(llama, place, out):
    models.edit_config(llama, model_type="next_month")
    convert(llama, place.address, max_shard_size="30kB")
    assert weightferry.diff(llama, place.address).same
    convert(place.address, out)
    models.assert_same_weights(llama, out)
    assert models.config(out) == models.config(llama)


@pytest.mark.parametrize("name", ["megatron_dp_reshardable_tp", "deepspeed_zero3", "verl_fsdp2"])
def test_a_run_in_a_bucket_gives_its_optimizer_state(name, place, out):
    run = samples.folders("trainers")[name] / "checkpoint"
    convert(place.put(models.contents(run)), out, "megatron", training_state=True)
    assert weightferry.diff(run, out, training_state=True).weights == []
