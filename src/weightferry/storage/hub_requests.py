"""Requests to the Hugging Face hub itself, which allows only so many in each five minutes."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import huggingface_hub as hub

from weightferry.errors import StorageError, first_line
from weightferry.storage import network
from weightferry.storage.target import OutageError

LOG_IN = "A gated model needs `hf auth login`."

_MOST_WAIT_SECONDS = 15 * 60
_USUAL_WAIT_SECONDS = 30  # where the answer does not say how long to wait
_RETRY_SECONDS = (0.5, 2, 8)

Result = TypeVar("Result")


def model_info(name: str, revision: str | None, address: str) -> hub.ModelInfo:
    """An outage is not retried, so that a machine with no network turns to its cache at once."""

    def ask() -> hub.ModelInfo:
        with _asking(address):
            return hub.model_info(name, revision=revision, files_metadata=True)

    return waiting_out_rate_limit(ask)


def file_metadata(name: str, commit: str, path: str) -> hub.HfFileMetadata:
    """Its `location` is a link that serves any range of the file."""

    def ask() -> hub.HfFileMetadata:
        url = hub.hf_hub_url(name, path, revision=commit)
        with _asking(f"hf://{name}/{path}"):
            # With no Accept of ours, huggingface_hub asks for a Xet file's description in place
            # of the redirect. The location is then the hub's own, and each range counts there.
            return hub.get_hf_file_metadata(url, headers={"Accept": "*/*"})

    for seconds in _RETRY_SECONDS:
        try:
            return waiting_out_rate_limit(ask)
        except (network.DeniedError, network.RateLimitError):
            raise
        except OutageError:
            time.sleep(seconds)
    return waiting_out_rate_limit(ask)


def waiting_out_rate_limit(request: Callable[[], Result]) -> Result:
    waited = 0
    while True:
        try:
            return request()
        except network.RateLimitError as limit:
            # The hub rounds down to whole seconds.
            seconds = _USUAL_WAIT_SECONDS if limit.seconds is None else limit.seconds + 1
            if (waited := waited + seconds) > _MOST_WAIT_SECONDS:
                raise
        logging.getLogger("weightferry").warning(
            "The Hugging Face hub has had too many requests. Waiting %d s.", seconds
        )
        time.sleep(seconds)


@contextmanager
def _asking(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class across its releases
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        way_out = f"Check the name and the revision. {LOG_IN}"
        if status == 404 or (response is None and isinstance(error, ValueError)):
            raise StorageError(f"Cannot fetch {address}: {first_line(error)} {way_out}") from error
        failure = network.failure("fetch", address, first_line(error), status, way_out)
        if isinstance(failure, network.RateLimitError) and response is not None:
            failure.seconds = _seconds_to_wait(response.headers)
        raise failure from error


def _seconds_to_wait(headers: Mapping[str, str]) -> int | None:
    """The hub says `RateLimit: "resolvers";r=0;t=55`, and a mirror may say `Retry-After: 55`."""
    found = re.search(r"\bt\s*=\s*(\d+)", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return int(found[1]) if found else None
