"""Joins a Ray cluster, or starts a private one on this machine."""

import logging
import os
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from weightferry.errors import UsageError, first_line
from weightferry.units import MIB

# Where the buckets are. Workers use their own credentials: Ray's traffic is not encrypted.
_ENDPOINTS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "STORAGE_EMULATOR_HOST",
    "AZURE_STORAGE_ACCOUNT",
    "AZURE_STORAGE_ACCOUNT_NAME",
)


@contextmanager
def connected(address: str) -> Iterator[dict[str, str]]:
    """Yields the environment variables that a task must set."""
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray. Run: pip install 'weightferry[ray]'")
    for_tasks = {name: os.environ[name] for name in _ENDPOINTS if name in os.environ}
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # by the calling program
        yield for_tasks
        return
    with ExitStack() as stack:
        if address.lower() == "local":
            address, for_tasks["HOME"] = "local", str(Path.home())
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="weightferry-"))
            stack.enter_context(_environment(_private_settings()))
            _start(address, home)
        else:
            _require_listener(address)
            _start(address, None)
        stack.callback(sys.modules["ray"].shutdown)
        yield for_tasks


@cache
def _private_settings() -> dict[str, str]:
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # The token keeps out other local users. Ray reads these two only once, so it is too late for
    # them if it has been imported.
    if "ray" not in sys.modules:
        settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    return settings


def _start(address: str, home: str | None) -> None:
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    try:
        if home is None:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            return
        # Without this file, Ray asks the clouds' metadata services where it runs, even with usage
        # statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # listen on loopback alone
        with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                address,
                include_dashboard=False,
                object_store_memory=512 * MIB,  # it holds only the plan
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except Exception as error:  # its errors share no base class
        raise UsageError(
            f"Cannot use Ray at {address}: {first_line(error)} Check it with `ray status`."
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)  # Ray puts in one that just exits


def _require_listener(address: str) -> None:
    """Fail at once if nothing listens there, since Ray itself would retry for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        elif address != "auto":
            raise ValueError("it has no port")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot use Ray at {address}: {first_line(error)} "
            "Give --ray the HOST:PORT of a running head node, or auto, or local."
        ) from error


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
