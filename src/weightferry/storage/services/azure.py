"""Azure Blob Storage, as `az://CONTAINER/...`, with the variables of the `az` command."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from azure.core.exceptions import AzureError, ClientAuthenticationError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobBlock, BlobServiceClient
from obstore.store import AzureStore

from weightferry.errors import UsageError, first_line
from weightferry.storage import network
from weightferry.storage.services import Service, checksum

if TYPE_CHECKING:
    from obstore.store import AzureCredential

_CREDENTIALS = (
    "Check your rights, and set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with "
    "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or `az login`."
)
_RETRY: dict[str, Any] = {"retry_total": 5, "initial_backoff": 1, "increment_base": 2}
_MARKER = memoryview(b"\0weightferry is replacing this file\n")  # no format begins like this


def _setting(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


class Blocks(Service):
    """Blocks are out of sight until a list of them is committed, and lapse after a week.

    Azure has no uploads as such: it discards all the uncommitted blocks of a blob together. Each
    of our uploads has a block 0, the marker, which is no part of the file and shows if that
    has happened.
    """

    credentials = _CREDENTIALS
    most_parts = 49_999  # and the marker

    def __init__(self, container: str) -> None:
        self._address = f"az://{container}"
        with self._requesting("reach", ""):
            if text := _setting("CONNECTION_STRING"):
                self._account = BlobServiceClient.from_connection_string(text, **_RETRY)
            elif name := _setting("ACCOUNT", "ACCOUNT_NAME"):
                secret = _setting("KEY", "ACCOUNT_KEY", "SAS_TOKEN")
                url = f"https://{name}.blob.core.windows.net"
                self._account = BlobServiceClient(url, secret or DefaultAzureCredential(), **_RETRY)
            else:
                raise UsageError(f"No storage account is named for {self._address}. {_CREDENTIALS}")
            self._credential()  # fail here, with our own message
        self._container = self._account.get_container_client(container)
        endpoint = self._account.url.partition("?")[0].rstrip("/")
        self.store = AzureStore(
            container,
            account_name=self._account.account_name or "",
            endpoint=endpoint,
            credential_provider=self._credential,
            client_options=network.client_options(endpoint),
            retry_config=network.RETRY,
        )

    def _credential(self) -> "AzureCredential":
        identity = self._account.credential
        if hasattr(identity, "account_key"):
            return {"access_key": identity.account_key, "expires_at": None}
        if identity is None:
            return {"sas_token": urlsplit(self._account.url).query, "expires_at": None}
        token = identity.get_token("https://storage.azure.com/.default")
        return {"token": token.token, "expires_at": datetime.fromtimestamp(token.expires_on, UTC)}

    def put(self, key: str, data: bytes, md5: str) -> None:
        with self._requesting("write", key):
            self._container.upload_blob(key, data, overwrite=True, headers={"Content-MD5": md5})

    def delete(self, key: str) -> None:
        with self._requesting("delete", key), suppress(ResourceNotFoundError):
            self._container.delete_blob(key)

    def start(self, key: str) -> str:
        upload = os.urandom(8).hex()
        self.send(key, upload, 0, _MARKER, checksum(_MARKER))
        return upload

    def send(self, key: str, upload: str, number: int, data: memoryview, md5: str) -> str:
        block, blob = _block_id(upload, number), self._container.get_blob_client(key)
        with self._requesting("write", key):
            blob.stage_block(block, bytes(data), headers={"Content-MD5": md5})
        return block

    def is_open(self, key: str, upload: str) -> bool:
        with self._requesting("write", key), suppress(ResourceNotFoundError):
            committed, uncommitted = self._container.get_blob_client(key).get_block_list("all")
            return any(block.id == _block_id(upload, 0) for block in (*committed, *uncommitted))
        return False

    def withdraw(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        """Deleting a blob would discard the new blocks too. So they are committed behind the
        marker, where no framework can read them, and `complete` lists them again without it."""
        self.complete(key, upload, [_block_id(upload, 0), *receipts])

    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        blob = self._container.get_blob_client(key)
        with self._requesting("write", key):
            blob.commit_block_list([*map(BlobBlock, receipts)], validate_content=True)

    def abort(self, key: str, upload: str) -> None:
        """Azure has no call for it."""

    @contextmanager
    def _requesting(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (AzureError, ValueError) as error:
            address, reason = f"{self._address}/{key}", first_line(error)
            code = getattr(error, "error_code", None)
            if code == "Md5Mismatch" or "contentMD5" in reason:  # the second is Azurite's
                raise network.garbled(action, address, reason) from error
            if code == "InvalidBlockList":
                raise network.LostUploadError.of(address) from error
            denied = isinstance(error, ClientAuthenticationError | ValueError)
            status = 401 if denied else getattr(error, "status_code", None)
            raise network.failure(action, address, reason, status, _CREDENTIALS) from error


def _block_id(upload: str, number: int) -> str:
    return f"{upload}-{number:05d}"  # those of one blob must be equally long


connect = Blocks
