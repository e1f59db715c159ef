"""The vendors' converters, run through the judges of the test suite."""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from judges import NEMO_PYTHON, Judge


class Peer(NamedTuple):
    title: str
    judge: str
    python: Path | str


class PeerMeasurement(NamedTuple):
    title: str
    seconds: float
    seconds_without_imports: float
    peak_mib: float


PEERS = {
    "bridge": Peer("Megatron-Bridge", "bridge", sys.executable),
    "nemo": Peer("NeMo", "nemo_2", NEMO_PYTHON),
}


def measure_peer(peer, function, **arguments):
    """With a flush, which the tools leave out."""
    started = time.perf_counter()
    with Judge(peer.judge, python=peer.python) as judge:
        judge("ready")
        imported = time.perf_counter()
        peak_bytes = judge(function, **arguments)
        os.sync()
        ended = time.perf_counter()
    return PeerMeasurement(peer.title, ended - started, ended - imported, peak_bytes / 1024**2)
