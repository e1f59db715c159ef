"""Runs the command as a user does."""

import subprocess
import sys


def run(*arguments, status=0, **options):
    command = [sys.executable, "-m", "weightferry", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result
