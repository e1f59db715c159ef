"""Google Cloud Storage, with application default credentials."""

import os
import threading
from datetime import UTC
from typing import TYPE_CHECKING, Any

import botocore.session
import google.auth
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from obstore.store import GCSStore

from weightferry.errors import first_line
from weightferry.storage import network
from weightferry.storage.services import Service, s3

if TYPE_CHECKING:
    from obstore.store import GCSCredential

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_CREDENTIALS = (
    "Check your rights, and set GOOGLE_APPLICATION_CREDENTIALS or run "
    "`gcloud auth application-default login`."
)


class _Token:
    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._identity: Any = None

    def __call__(self) -> "GCSCredential":
        with self._lock:
            try:
                self._identity = self._identity or google.auth.default([_SCOPE])[0]
                if not self._identity.valid:
                    self._identity.refresh(Request())
            except GoogleAuthError as error:
                status = None if isinstance(error, TransportError) else 401
                raise network.failure(
                    "reach", self._address, first_line(error), status, _CREDENTIALS
                ) from error
            expiry = self._identity.expiry
            return {
                "token": self._identity.token,
                "expires_at": expiry and expiry.replace(tzinfo=UTC),
            }

    def sign(self, request: Any, **_: object) -> None:
        request.headers["Authorization"] = f"Bearer {self()['token']}"


def connect(bucket: str) -> Service:
    address, emulator = f"gs://{bucket}", os.environ.get("STORAGE_EMULATOR_HOST")
    endpoint = emulator or "https://storage.googleapis.com"
    endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
    client = s3.make_client(
        botocore.session.get_session(), signed=False, region_name="auto", endpoint_url=endpoint
    )
    token = None
    if not emulator or "GOOGLE_APPLICATION_CREDENTIALS" in os.environ:
        token = _Token(address)
        token()  # fail here, with our own message
        client.meta.events.register("before-send.s3", token.sign)
    store = GCSStore(
        bucket,
        base_url=endpoint,
        skip_signature=not token,
        credential_provider=token,
        client_options=network.client_options(endpoint),
        retry_config=network.RETRY,
    )
    return s3.Multipart(address, client, store, _CREDENTIALS)
