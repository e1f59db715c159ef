"""Azure Blob Storage, as `az://CONTAINER/...`, with the variables of the `az` command."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobBlock, BlobServiceClient
from obstore.store import AzureStore

from weightferry.errors import UsageError
from weightferry.storage import network
from weightferry.storage.services import Service
from weightferry.storage.target import first_line

if TYPE_CHECKING:
    from obstore.store import AzureCredential

_CREDENTIALS = (
    "Check your rights, and set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with "
    "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or `az login`."
)
_RETRY: dict[str, Any] = {"retry_total": 5, "initial_backoff": 1, "increment_base": 2}


def _setting(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


class Blocks(Service):
    """Blocks are out of sight until a list of them is committed, and lapse after a week."""

    credentials = _CREDENTIALS
    most_parts = 50_000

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

    def start(self, key: str) -> str:
        return os.urandom(8).hex()

    def send(self, key: str, upload: str, number: int, data: memoryview) -> str:
        block = f"{upload}-{number:05d}"  # those of one blob must be equally long
        with self._requesting("write", key):
            self._container.get_blob_client(key).stage_block(block, bytes(data))
        return block

    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        with self._requesting("write", key):
            self._container.get_blob_client(key).commit_block_list([*map(BlobBlock, receipts)])

    def abort(self, key: str, upload: str) -> None:
        """Azure has no call for it."""

    def unfinished(self, prefix: str) -> None:
        return None

    @contextmanager
    def _requesting(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (AzureError, ValueError) as error:
            denied = isinstance(error, ClientAuthenticationError | ValueError)
            status = 401 if denied else getattr(error, "status_code", None)
            address = f"{self._address}/{key}"
            raise network.failure(
                action, address, first_line(error), status, _CREDENTIALS
            ) from error


connect = Blocks
