"""The README's first example is real: its commands run, and print what it shows."""

import re
import shlex
from pathlib import Path

import huggingface_hub
import pytest
from support.command import run

README = (Path(__file__).parents[1] / "README.md").read_text()


def _words(text):
    """Without the line breaks of a terminal, and without times, which vary."""
    return " ".join(re.sub(r"\\\n| in [\d.]+ s\.", " ", text).split())


def test_the_first_example_prints_what_it_shows(tmp_path, monkeypatch):
    example = re.search(r"```console\n(.*?)```", README, re.DOTALL)[1]
    try:
        huggingface_hub.hf_hub_download(re.search(r"hf://(\S+)", example)[1], "config.json")
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    monkeypatch.chdir(tmp_path)
    steps = re.findall(r"^\$ weightferry (.*)\n((?:[^$].*\n)*)", example, re.MULTILINE)
    assert len(steps) == 3
    for command, shown in steps:
        printed = _words(run(*shlex.split(command)).stdout)
        for excerpt in shown.split("..."):
            assert _words(excerpt) in printed
