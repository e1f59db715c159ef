"""Tiny checkpoints that the real frameworks wrote, each with the same model as `expected_hf`.

A few are in tests/data. The full set is used where WEIGHTFERRY_SAMPLES, or else
../shared/checkpoints, has its archives.
"""

import atexit
import functools
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

_TESTS = Path(__file__).parents[1]
_FULL_SET = Path(os.environ.get("WEIGHTFERRY_SAMPLES", _TESTS.parents[1] / "shared/checkpoints"))


@functools.cache
def folders(ecosystem):
    """By name. They are shared between tests: copy one before changing it."""
    archives = (place / f"{ecosystem}.tar.xz" for place in (_FULL_SET, _TESTS / "data"))
    root = Path(tempfile.mkdtemp(prefix="weightferry-samples-"))
    atexit.register(shutil.rmtree, root)
    with tarfile.open(next(filter(Path.exists, archives))) as archive:
        archive.extractall(root, filter="data")
    return {folder.name: folder for folder in sorted((root / ecosystem).iterdir())}


def about(folder):
    return json.loads((folder / "about.json").read_text())
