"""Amazon S3 and compatible servers, with the credentials and settings of the `aws` command."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.handlers import add_expect_header
from obstore.store import S3Store

from weightferry.errors import StorageError, first_line
from weightferry.storage import network
from weightferry.storage.services import Service

if TYPE_CHECKING:
    from obstore.store import ObjectStore, S3Credential

_CREDENTIALS = (
    "Check your rights, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "and AWS_ENDPOINT_URL."
)


def connect(bucket: str) -> Service:
    with _requesting("reach", f"s3://{bucket}", _CREDENTIALS):
        session = botocore.session.get_session()
        keys = session.get_credentials()  # with none, a public bucket can still be read
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        client = make_client(session, signed=bool(keys), region_name=region or "us-east-1")
        home, url = _region_and_url(client, bucket)
        if home != client.meta.region_name:
            client = make_client(session, signed=bool(keys), region_name=home)
            _, url = _region_and_url(client, bucket)
    # obstore reads each from the environment unless it is given, and prefers the second.
    endpoints: Any = {"aws_endpoint": url, "aws_endpoint_url_s3": url}
    store = S3Store(
        bucket,
        config=endpoints,
        virtual_hosted_style_request=True,  # to obstore, this means that `url` names the bucket
        region=home,
        skip_signature=not keys,
        credential_provider=partial(_current_keys, keys) if keys else None,
        client_options=network.client_options(url, session.get_config_variable("ca_bundle")),
        retry_config=network.RETRY,
    )
    return Multipart(f"s3://{bucket}", client, store, _CREDENTIALS)


def make_client(session: Any, *, signed: bool, **where: str) -> Any:
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", 6)
    config = Config(
        signature_version=None if signed else UNSIGNED,
        max_pool_connections=64,
        retries={"mode": "standard", "total_max_attempts": int(attempts)},
        # Many servers lack the newer checksums. We send an MD5, which all of them know.
        request_checksum_calculation="when_required",
        s3={"payload_signing_enabled": False},
    )
    client = session.create_client("s3", config=config, **where)
    # "Expect: 100-continue" would cost a round trip for each part.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    return client


def _region_and_url(client: Any, bucket: str) -> tuple[str, str]:
    """The URL is taken from a request, so it follows settings such as addressing_style."""
    urls: list[str] = []
    client.meta.events.register(
        "before-send.s3.HeadBucket", lambda request, **_: urls.append(request.url)
    )
    try:
        response = client.head_bucket(Bucket=bucket)
    except exceptions.ClientError as error:  # rights may be limited to a prefix
        response = error.response
        if _status_of(error) == 404:
            raise StorageError(f"There is no bucket s3://{bucket}. Check its name.") from None
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    return str(headers.get("x-amz-bucket-region") or client.meta.region_name), urls[-1].rstrip("/")


def _current_keys(keys: Any) -> "S3Credential":
    """botocore renews credentials that expire within ten minutes."""
    frozen = keys.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + timedelta(minutes=10),
    }


class Multipart(Service):
    """S3's multipart upload, which Google's XML API has too."""

    def __init__(self, address: str, client: Any, store: "ObjectStore", credentials: str) -> None:
        self._address, self._client = address, client
        self._bucket = address.partition("://")[2]
        self.store, self.credentials = store, credentials

    def _call(self, operation: str, key: str, **fields: Any) -> Any:
        with _requesting("write", f"{self._address}/{key}", self.credentials):
            return getattr(self._client, operation)(Bucket=self._bucket, Key=key, **fields)

    def put(self, key: str, data: bytes, md5: str) -> None:
        self._call("put_object", key, Body=data, ContentMD5=md5)

    def delete(self, key: str) -> None:
        with _requesting("delete", f"{self._address}/{key}", self.credentials):
            try:
                self._client.delete_object(Bucket=self._bucket, Key=key)
            except exceptions.ClientError as error:
                if _status_of(error) != 404:  # Google's answer for an absent object
                    raise

    def start(self, key: str) -> str:
        return str(self._call("create_multipart_upload", key)["UploadId"])

    def send(self, key: str, upload: str, number: int, data: memoryview, md5: str) -> str:
        part = {"UploadId": upload, "PartNumber": number, "ContentMD5": md5}
        return str(self._call("upload_part", key, Body=_Body(data), **part)["ETag"])

    def is_open(self, key: str, upload: str) -> bool:
        try:
            listed = self._call("list_parts", key, UploadId=upload, MaxParts=1)
        except network.LostUploadError:
            return False
        # For an upload that is gone, SeaweedFS lists no parts and reports no error.
        return bool(listed.get("Parts")) or upload in self._uploads_of(key)

    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        parts = [{"PartNumber": n, "ETag": receipt} for n, receipt in enumerate(receipts, 1)]
        self._call(
            "complete_multipart_upload", key, UploadId=upload, MultipartUpload={"Parts": parts}
        )

    def abort(self, key: str, upload: str) -> None:
        for found in [upload] if upload else self._uploads_of(key):
            with suppress(network.LostUploadError):
                self._call("abort_multipart_upload", key, UploadId=found)

    def _uploads_of(self, key: str) -> list[str]:
        """MinIO lists uploads only for a whole key, and none for a folder."""
        pages = self._client.get_paginator("list_multipart_uploads")
        with _requesting("list", f"{self._address}/{key}", self.credentials):
            return [
                upload["UploadId"]
                for page in pages.paginate(Bucket=self._bucket, Prefix=key)
                for upload in page.get("Uploads", ())
                if upload["Key"] == key
            ]


class _Body(io.IOBase):
    """A slab as a file, with no copy of it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int = -1) -> memoryview:
        part = self._data[self._position :][: None if size < 0 else size]
        self._position += len(part)
        return part

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position


def _status_of(error: Any) -> int | None:
    status: int | None = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


@contextmanager
def _requesting(action: str, address: str, credentials: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code, reason = error.response.get("Error", {}).get("Code"), first_line(error)
        if code in ("BadDigest", "InvalidDigest", "IncompleteBody"):
            raise network.garbled(action, address, reason) from error
        if code in ("NoSuchUpload", "InvalidPart"):
            raise network.LostUploadError.of(address) from error
        raise network.failure(action, address, reason, _status_of(error), credentials) from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise network.failure(action, address, first_line(error), None, credentials) from error
    except (exceptions.BotoCoreError, ValueError, RuntimeError) as error:
        # A profile or a setting is wrong, or renewed credentials have expired already.
        raise network.failure(action, address, first_line(error), 401, credentials) from error
