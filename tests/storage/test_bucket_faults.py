"""Corruption, expiry, missing rights and --overwrite, on mocks of S3, Google and Azure."""

import datetime
import functools
import ipaddress
import json
import os
import socket
import ssl
from contextlib import contextmanager

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support import bucket_mocks, models, servers
from support.servers import BUCKET

import weightferry
from weightferry import StorageError, UsageError, convert
from weightferry.engine import journal
from weightferry.errors import Preempted
from weightferry.storage import bucket_client, lease
from weightferry.storage.target import WORK

TRACKER = "latest_checkpointed_iteration.txt"
MINE = {"README.md": b"mine", ".git/HEAD": b"mine", "data/config.json": b"mine"}
only_s3 = pytest.mark.parametrize("cloud", ["s3"], indirect=True)


@functools.cache
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key, key.private_bytes(*form, serialization.NoEncryption())


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No client may see this machine's credentials, or turn to a cloud's metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    look_up, strangers = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(journal, "_ENTRY_SECONDS", 0)
    bucket_client.connect.cache_clear()
    yield
    bucket_client.connect.cache_clear()
    assert not strangers


class Cloud:
    """The folder `out` of a mock bucket, and the user's credentials for it."""

    def __init__(self, scheme, server, home, setenv):
        self.scheme, self.server, self.bucket = scheme, server, server.bucket
        self.address = f"{scheme}://{BUCKET}/out"
        self._home, self._setenv = home, setenv
        self.log_in()

    def log_in(self):
        """Get the credentials that are valid now, in the way that is usual for the service."""
        url, token, file = self.server.url, self.bucket.token, self._home / "credentials"
        if self.scheme == "s3":
            keys = f"aws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}"
            file.write_text(f"[default]\n{keys}\n")
            settings = servers.s3_environment(url) | {"AWS_SHARED_CREDENTIALS_FILE": str(file)}
            settings = {name: value for name, value in settings.items() if "ACCESS" not in name}
        elif self.scheme == "gs":
            self.server.granted = token
            account = {"type": "service_account", "client_email": "tests", "project_id": "tests"}
            account |= {"private_key": private_key()[1].decode(), "token_uri": f"{url}/token"}
            file.write_text(json.dumps(account))
            settings = {"GOOGLE_APPLICATION_CREDENTIALS": str(file), "STORAGE_EMULATOR_HOST": url}
        else:
            text = f"BlobEndpoint={url}/account;SharedAccessSignature=sv=2024-11-04&sig={token}"
            settings = {"AZURE_STORAGE_CONNECTION_STRING": text}
        for name, value in settings.items():
            self._setenv(name, value)

    def put(self, files):
        for name, data in files.items():
            self.bucket.store(f"out/{name}", data)
        return self.address

    def contents(self):
        return self.bucket.contents("out/")

    def visible(self):
        return {name: data for name, data in self.contents().items() if WORK not in name}

    def mend(self):
        self.server.before = lambda request: None


@pytest.fixture
def start(tmp_path, monkeypatch):
    @contextmanager
    def start(scheme, **options):
        with bucket_mocks.serving(scheme, **options) as server:
            yield Cloud(scheme, server, tmp_path, monkeypatch.setenv)

    return start


@pytest.fixture(params=["s3", "gs", "az"])
def cloud(request, start):
    with start(request.param) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def source(saved):
    return saved("llama")


@pytest.fixture(scope="module")
def local(source, tmp_path_factory):
    """The files that a run to a disk gives."""

    @functools.cache
    def local(to="hf", **options):
        folder = tmp_path_factory.mktemp("local")
        convert(source, folder, to, **options)
        return models.contents(folder)

    return local


def is_part(request):
    return request.command == "PUT" and (
        "partNumber" in request.query or "blockid" in request.query
    )


def is_completion(request):
    on_azure = request.command == "PUT" and request.query.get("comp") == "blocklist"
    return on_azure or (request.command == "POST" and "uploadId" in request.query)


def preempt(done, total):
    if done > total / 2:
        raise Preempted


def flip_a_bit(request):
    request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])


def test_a_flipped_bit_is_noticed_and_sent_again(cloud, source, local):
    flipped = []

    def flip_once(request):
        identity = request.key, request.body
        checked = request.command == "PUT" and request.body and not request.key.endswith("lock")
        if checked and identity not in flipped:
            flipped.append(identity)
            flip_a_bit(request)

    cloud.server.before = flip_once
    with pytest.raises(Preempted):  # so that the journal, which holds CRCs, is read back too
        convert(source, cloud.address, "megatron", progress=preempt, threads=1)
    assert convert(source, cloud.address, "megatron").resumed_bytes
    assert cloud.contents() == local("megatron")
    assert len(flipped) > len(local("megatron"))


def test_a_proxy_that_always_corrupts_stops_the_run(cloud, source):
    cloud.server.before = lambda request: flip_a_bit(request) if is_part(request) else None
    with pytest.raises(StorageError, match="Check the network"):
        convert(source, cloud.address)
    assert not cloud.visible()


def test_expired_credentials_keep_the_work(cloud, source, local):
    def expire(done, total):
        if done > total / 2:
            cloud.bucket.token = "second"

    with pytest.raises(StorageError, match=r"Check your rights.*same command to carry on"):
        convert(source, cloud.address, "megatron", progress=expire, threads=1)
    cloud.log_in()
    report = convert(source, cloud.address, "megatron")
    assert report.resumed_bytes > report.bytes / 2
    assert cloud.contents() == local("megatron")


def test_new_credentials_are_taken_up_during_a_run(cloud, source, local):
    def rotate(done, total):
        if done > total / 2 and cloud.bucket.token == "first":
            with cloud.bucket.lock:
                cloud.bucket.token = "second"
                cloud.log_in()

    copy = f"{cloud.scheme}://{BUCKET}/copy"
    convert(cloud.put(models.contents(source)), copy, "megatron", progress=rotate, threads=1)
    assert cloud.bucket.token == "second"
    assert cloud.bucket.contents("copy/") == local("megatron")


def test_uploads_that_lapsed_start_afresh(cloud, source, local):
    with pytest.raises(Preempted):
        convert(source, cloud.address, progress=preempt, threads=1)
    cloud.bucket.parts.clear()
    assert not convert(source, cloud.address).resumed_bytes
    assert cloud.contents() == local()


def test_uploads_that_are_lost_in_a_run_cost_no_old_checkpoint(cloud, source, local):
    def lose(done, total):
        if done == total:
            cloud.bucket.parts.clear()

    with pytest.raises(StorageError, match="are gone"):
        convert(source, cloud.put(local()), "megatron", overwrite=True, progress=lose, threads=1)
    assert cloud.contents() == local()


@only_s3
def test_uploads_whose_ids_were_never_saved_are_aborted(cloud, source, local, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    cloud.server.before = lambda r: 503 if r.command == "PUT" and cloud.bucket.parts else None
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda self: None)
    with pytest.raises(StorageError):
        convert(source, cloud.address)
    assert cloud.bucket.parts
    cloud.mend()
    convert(source, cloud.address)
    assert cloud.contents() == local()
    assert not cloud.bucket.parts


def test_a_cut_answer_is_asked_for_again(cloud, source, local):
    cut = set()

    def cut_once(request):
        if request.command == "GET" and request.path not in cut and "uploadId" not in request.path:
            cut.add(request.path)
            return "cut"
        return None

    cloud.server.before = cut_once
    convert(cloud.put(models.contents(source)), f"{cloud.scheme}://{BUCKET}/copy", "megatron")
    assert cloud.bucket.contents("copy/") == local("megatron")
    assert any("delimiter" in path for path in cut)


def test_a_new_output_needs_no_right_to_delete(cloud, source, local):
    cloud.bucket.rights.remove("delete")
    convert(source, cloud.address)
    assert cloud.visible() == local()
    assert weightferry.diff(source, cloud.address).same
    with pytest.raises(UsageError, match="not empty"):
        convert(source, cloud.address, dry_run=True)
    for dry_run in (True, False):
        with pytest.raises(StorageError, match="--overwrite needs the right to delete"):
            convert(source, cloud.address, "megatron", overwrite=True, dry_run=dry_run)
    assert cloud.visible() == local()

    cloud.bucket.rights.add("delete")
    convert(source, cloud.address, "megatron", overwrite=True)
    assert cloud.contents() == local("megatron")


def test_a_dry_run_writes_nothing_and_sees_that_it_may_not(cloud, source):
    convert(source, cloud.address, dry_run=True)
    assert next(cloud.bucket.numbers) == 1  # no object or upload was ever made
    cloud.bucket.rights.clear()
    with pytest.raises(StorageError, match=r"Cannot write .*Check your rights"):
        convert(source, cloud.address, dry_run=True)


@pytest.mark.parametrize(
    ("old", "new"), [("hf", "hf"), ("hf", "megatron"), ("megatron", "hf"), ("cs-2.5", "cs-2.5")]
)
def test_overwrite_replaces_the_earlier_checkpoint_and_nothing_else(cloud, source, local, old, new):
    earlier = local(old, **{"max_shard_size": "30kB"} if old == "hf" else {})
    cloud.put(earlier | MINE)
    foreseen = convert(source, cloud.address, new, overwrite=True, dry_run=True)
    assert cloud.contents() == earlier | MINE
    report = convert(source, cloud.address, new, overwrite=True)
    assert cloud.contents() == local(new) | MINE
    assert report.removed == foreseen.removed == sorted(earlier.keys() - local(new).keys())
    assert report.replaced == foreseen.replaced == sorted(earlier.keys() & local(new).keys())


def test_overwrite_at_the_top_of_a_bucket_neither_lists_nor_deletes_the_rest(cloud, source, local):
    cloud.put(local())
    convert(source, f"{cloud.scheme}://{BUCKET}", overwrite=True)
    assert cloud.contents() == local()
    assert cloud.bucket.contents("")["config.json"] == local()["config.json"]
    listings = [query for verb, key, query in cloud.server.requests if verb == "GET" and not key]
    assert all("delimiter" in query or WORK in query["prefix"] for query in listings)


def test_an_overwrite_that_is_cut_short_leaves_nothing_loadable(cloud, source, local):
    cloud.put(local(dtype="float16"))
    cloud.server.before = lambda r: 403 if is_completion(r) and "safetensors" in r.key else None
    with pytest.raises(StorageError, match="same command to carry on"):
        convert(source, cloud.address, overwrite=True)
    with pytest.raises((KeyError, ValueError)):
        json.loads(cloud.contents()["config.json"])
    cloud.mend()
    report = convert(source, cloud.address, overwrite=True)
    assert report.resumed_bytes == report.bytes
    assert cloud.contents() == local()


@pytest.mark.parametrize("overwrite", [False, True])
def test_training_steps_are_refused(cloud, source, overwrite):
    run = {"iter_0000050/__0_0.distcp": b"trained", TRACKER: b"50"}
    with pytest.raises(UsageError, match=r"training steps \(iter_0000050\)"):
        convert(source, cloud.put(run), "megatron", overwrite=overwrite)
    assert cloud.contents() == run


def test_a_step_that_is_saved_during_the_run_is_safe(cloud, source):
    run = {"iter_0000050/__0_0.distcp": b"trained", TRACKER: b"50"}
    with pytest.raises(UsageError, match="training steps"):
        convert(
            source, cloud.address, "megatron", overwrite=True, progress=lambda *_: cloud.put(run)
        )
    assert cloud.contents() == run


@only_s3
def test_the_addressing_style_holds_for_every_request(cloud, source, local, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    # The mock is also the proxy, so no name is ever looked up.
    monkeypatch.setenv("HTTP_PROXY", cloud.server.url)
    host = f"localhost:{cloud.server.server_port}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{host}")
    hosts = set()
    cloud.server.before = lambda request: hosts.add(request.headers["Host"])
    convert(source, cloud.address)
    assert weightferry.diff(source, cloud.address).same
    assert hosts == {f"{BUCKET}.{host}"}


def self_signed_certificate():
    key, now = private_key()[0], datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")])
    day = datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


@pytest.mark.parametrize(
    ("scheme", "variable"),
    [("s3", "AWS_CA_BUNDLE"), ("gs", "REQUESTS_CA_BUNDLE"), ("az", "REQUESTS_CA_BUNDLE")],
)
def test_a_private_certificate_is_trusted(start, source, tmp_path, monkeypatch, scheme, variable):
    (tmp_path / "bundle.pem").write_bytes(self_signed_certificate())
    (tmp_path / "key.pem").write_bytes(private_key()[1])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "bundle.pem", tmp_path / "key.pem")
    monkeypatch.setenv(variable, str(tmp_path / "bundle.pem"))
    with start(scheme, tls=tls) as cloud:
        convert(source, cloud.address)
        assert weightferry.diff(source, cloud.address).same


@only_s3
def test_credentials_that_cannot_be_renewed_are_explained(cloud, local, tmp_path, monkeypatch):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=1)
    keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "first"}
    (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": soon.isoformat()}))
    (tmp_path / "credentials").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    assert weightferry.open(cloud.put(local())).parameters

    bucket_client.connect.cache_clear()
    cloud.server.before = lambda request: (tmp_path / "keys").unlink(missing_ok=True)
    with pytest.raises(StorageError, match=r"retrieving credentials.*AWS_PROFILE"):
        weightferry.open(cloud.address)
