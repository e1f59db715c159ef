"""The real frameworks, run on a CPU in processes of their own, as judges of what we write.

A judge is a module here with functions that take and return JSON. `Judge` starts it once, since a
framework takes seconds to import, and every call then runs in a fresh fork.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
NEMO_PYTHON = TESTS.parent / ".envs/nemo/bin/python"  # made by `make test`; has transformers 4


class RejectedError(AssertionError):
    """The framework raised."""


class Judge:
    def __init__(self, module, *arguments, python=sys.executable):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", f"judges.{module}", *arguments],
            cwd=TESTS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def __call__(self, function, **arguments):
        print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            raise RuntimeError(f"the judge ended:\n{self._log.read()[-4000:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise RejectedError(reply["error"])
        return reply["result"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()
        self._log.close()
