"""How patient requests are, and which of their failures are worth running again after."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore import exceptions

from weightferry.errors import StorageError
from weightferry.storage.target import OutageError, first_line

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

# A slow link may take minutes over a request. Only silence is a failure.
_CLIENT: "ClientConfig" = {"timeout": "1h", "read_timeout": "60s", "connect_timeout": "10s"}
RETRY: "RetryConfig" = {"max_retries": 8, "retry_timeout": timedelta(minutes=3)}


def client_options(endpoint: str) -> "ClientConfig":
    return _CLIENT | {"allow_http": endpoint.startswith("http://")}


@contextmanager
def requesting(action: str, address: object, credentials: str) -> Iterator[None]:
    """Turns the client's errors into ours. It has already retried what may pass."""
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = re.sub(r"\?\S+", "", str(error))  # a query may hold a signature
        status = re.search(r"status code: (\d{3})[^:\n]*", text)
        reason = status[0] + "." if status else first_line(Exception(text))
        code = int(status[1]) if status else 404 if isinstance(error, FileNotFoundError) else None
        if isinstance(error, exceptions.InvalidPathError):
            code = 400
        raise failure(action, address, reason, code, credentials) from error


def failure(
    action: str, address: object, reason: str, status: int | None, credentials: str
) -> StorageError:
    problem = f"Cannot {action} {address}: {reason}"
    if is_outage(status):
        return OutageError(f"{problem} Check the network, then run the same command to carry on.")
    way_out = credentials if status in (401, 403) else "Check the address."
    return StorageError(f"{problem} {way_out}")


def is_outage(status: int | None) -> bool:
    """Whether the same request may succeed later. None stands for no answer at all."""
    return status is None or status >= 500 or status in (408, 429)
