"""The timeouts and retries of requests, and the errors that their failures become."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from obstore import exceptions

from weightferry.errors import StorageError, first_line
from weightferry.storage.target import OutageError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

# A slow link may take minutes over a request. Only silence is a failure.
_CLIENT: "ClientConfig" = {"timeout": "1h", "read_timeout": "60s", "connect_timeout": "10s"}
RETRY: "RetryConfig" = {"max_retries": 8, "retry_timeout": timedelta(minutes=3)}
_CHECK_THE_NETWORK = "Check the network, then run the same command to carry on."


class RateLimitError(OutageError):
    """The service has had too many requests."""

    seconds: int | None = None  # until it takes more, if it said so


class GarbledError(OutageError):
    """A request or its answer was damaged on the way, so sending it again may succeed."""


class DeniedError(OutageError):
    """The service refused the request. Credentials may expire in a long run, so work is kept."""

    status = 403


class LostUploadError(StorageError):
    """The service no longer has parts that it had accepted."""

    @classmethod
    def of(cls, address: object) -> "LostUploadError":
        return cls(
            f"The parts that were sent for {address} are gone: the upload lapsed, or another "
            "program removed it. Run the same command to send them again."
        )


def client_options(endpoint: str, ca_bundle: str | None = None) -> "ClientConfig":
    """`ca_bundle` is a file of certificates to trust. Its default is that of the vendors' SDKs."""
    if endpoint.startswith("http://"):
        return _CLIENT | {"allow_http": True}
    ca_bundle = ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")
    if ca_bundle and os.path.isfile(ca_bundle):
        return _CLIENT | {"root_certificate": Path(ca_bundle).read_bytes()}
    return _CLIENT.copy()


@contextmanager
def requesting(action: str, address: object, credentials: str) -> Iterator[None]:
    """Turns obstore's errors into ours."""
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = re.sub(r"\?\S+", "", str(error))  # a query may hold a signature
        status = re.search(r"status code: (\d{3})[^:\n]*", text)
        reason = status[0] + "." if status else first_line(Exception(text))
        if isinstance(error, FileNotFoundError | exceptions.InvalidPathError):
            raise failure(action, address, reason, 404, credentials) from error
        if isinstance(error, exceptions.UnauthenticatedError):  # or no credentials could be had
            raise failure(action, address, reason, 401, credentials) from error
        # obstore retries a request until its answer begins, and does not if that is then cut.
        if not status and re.search("body", reason, re.IGNORECASE):
            raise garbled(action, address, reason) from error
        code = int(status[1]) if status else None
        raise failure(action, address, reason, code, credentials) from error


def failure(
    action: str, address: object, reason: str, status: int | None, credentials: str
) -> StorageError:
    """The error for an HTTP status. None stands for no answer at all."""
    problem = f"Cannot {action} {address}: {reason}"
    if status == 429:
        return RateLimitError(f"{problem} Run the same command later to carry on.")
    if status is None or status >= 500 or status == 408:
        return OutageError(f"{problem} {_CHECK_THE_NETWORK}")
    if status in (400, 401, 403):  # S3 and Google answer an expired token with 400
        carry_on = " Then run the same command to carry on." if action == "write" else ""
        denied = DeniedError(f"{problem} {credentials}{carry_on}")
        denied.status = status
        return denied
    return StorageError(f"{problem} Check the address.")


def garbled(action: str, address: object, reason: str) -> GarbledError:
    return GarbledError(f"Cannot {action} {address}: {reason} {_CHECK_THE_NETWORK}")
