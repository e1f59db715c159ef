"""Amazon S3 and its likes, with the credentials and settings of the `aws` command."""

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

from weightferry.errors import StorageError
from weightferry.storage import network
from weightferry.storage.services import Service
from weightferry.storage.target import OutageError, first_line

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
        if (home := _region_of(client, bucket)) != client.meta.region_name:
            client = make_client(session, signed=bool(keys), region_name=home)
    endpoint = client.meta.endpoint_url
    store = S3Store(
        bucket,
        endpoint=endpoint,
        region=home,
        skip_signature=not keys,
        credential_provider=partial(_current, keys) if keys else None,
        client_options=network.client_options(endpoint),
        retry_config=network.RETRY,
    )
    return Multipart(f"s3://{bucket}", client, store, _CREDENTIALS)


def make_client(session: Any, *, signed: bool, **where: str) -> Any:
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", 6)
    config = Config(
        signature_version=None if signed else UNSIGNED,
        max_pool_connections=64,
        retries={"mode": "standard", "total_max_attempts": int(attempts)},
        # Many servers lack the newer checksums, and hashing each part would halve the rate.
        request_checksum_calculation="when_required",
        s3={"payload_signing_enabled": False},
    )
    client = session.create_client("s3", config=config, **where)
    client.meta.events.unregister("before-call.s3", add_expect_header)  # a round trip for each part
    return client


def _region_of(client: Any, bucket: str) -> str:
    try:
        response = client.head_bucket(Bucket=bucket)
    except exceptions.ClientError as error:  # rights may be limited to a prefix
        response = error.response
        if response["ResponseMetadata"]["HTTPStatusCode"] == 404:
            raise StorageError(f"There is no bucket s3://{bucket}. Check its name.") from None
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    return str(headers.get("x-amz-bucket-region") or client.meta.region_name)


def _current(keys: Any) -> "S3Credential":
    frozen = keys.get_frozen_credentials()  # renewed, unless good for ten more minutes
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

    def start(self, key: str) -> str:
        return str(self._call("create_multipart_upload", key)["UploadId"])

    def send(self, key: str, upload: str, number: int, data: memoryview) -> str:
        sent = self._call("upload_part", key, UploadId=upload, PartNumber=number, Body=_Body(data))
        return str(sent["ETag"])

    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        parts = [{"PartNumber": n, "ETag": receipt} for n, receipt in enumerate(receipts, 1)]
        self._call(
            "complete_multipart_upload", key, UploadId=upload, MultipartUpload={"Parts": parts}
        )

    def abort(self, key: str, upload: str) -> None:
        with suppress(StorageError):  # it may be gone already
            self._call("abort_multipart_upload", key, UploadId=upload)

    def unfinished(self, prefix: str) -> list[tuple[str, str]] | None:
        pages = self._client.get_paginator("list_multipart_uploads")
        try:
            with _requesting("list", f"{self._address}/{prefix}", self.credentials):
                return [
                    (upload["Key"], upload["UploadId"])
                    for page in pages.paginate(Bucket=self._bucket, Prefix=prefix)
                    for upload in page.get("Uploads", ())
                ]
        except OutageError:
            raise
        except StorageError:  # listing uploads is a right of its own
            return None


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


@contextmanager
def _requesting(action: str, address: str, credentials: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        raise network.failure(action, address, first_line(error), status, credentials) from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise network.failure(action, address, first_line(error), None, credentials) from error
    except (exceptions.BotoCoreError, ValueError) as error:  # a profile or a setting is wrong
        raise network.failure(action, address, first_line(error), 401, credentials) from error
