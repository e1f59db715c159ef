"""Runs the commands and the code of docs/guide.md in order, and holds the page to its promises.

A `sh` or `python` block of the page is a step. A `text` block after it is an excerpt of its output.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
import pytest
import torch
from judges import Judge
from support import models

import weightferry

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER = "It is a tool that converts LLM checkpoints."
LLAMA_CPP = ROOT / ".envs/llama.cpp/bin"
NO_LLAMA_CPP = "needs llama.cpp, which `make test` installs where micromamba is on the PATH"


@dataclass
class Step:
    language: str
    code: str
    excerpt: str = ""
    # The rest is filled in when the step runs.
    output: str | None = None
    samples: list = field(default_factory=list)

    @property
    def words(self):
        return shlex.split(self.code.replace("\\\n", ""))

    @property
    def needs_llama_cpp(self):
        return self.code.startswith(("python llama.cpp/", "llama-"))


def read_steps(page):
    steps = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "text":
            steps[-1].excerpt += text
        else:
            assert language in ("sh", "python")
            steps.append(Step(language, text))
    return steps


STEPS = read_steps((ROOT / "docs/guide.md").read_text())


def step_with(text):
    (found,) = (step for step in STEPS if text in step.code)
    if found.output is None:
        pytest.skip(NO_LLAMA_CPP)
    return found


def run_python(step, folder, megatron):
    if "megatron" in step.code:
        step.output = megatron("python", folder=folder, code=step.code)
        return
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(step.code, {})
    step.output = printed.getvalue()


def run_torchrun(step, folder, megatron):
    _, option, ranks, script, *flags = step.words
    assert (option, script) == ("--nproc-per-node", "pretrain_gpt.py")
    found = megatron("pretrain_gpt", folder=folder, flags=flags, ranks=int(ranks))
    step.output, step.samples = found["log"], found["samples"]


def run_program(step, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), str(LLAMA_CPP), os.environ["PATH"]])
    result = subprocess.run(
        step.words,
        cwd=folder,
        env=os.environ
        | {"PATH": path, "LLAMA_ARG_THREADS": "1"},  # its threads spin while they wait
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    step.output = result.stdout + result.stderr
    expected = {"error:": 2, "Different": 1}.get(step.excerpt.partition(" ")[0], 0)
    assert result.returncode == expected, step.output


@pytest.fixture(scope="module")
def original():
    try:
        files = ["*.json", "*.txt", "model.safetensors"]
        return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")


@pytest.fixture(scope="module", autouse=True)
def folder(original, tmp_path_factory):
    """The reader's working folder, once every step has run in it."""
    folder = tmp_path_factory.mktemp("guide")
    (folder / "llama.cpp").symlink_to(LLAMA_CPP)
    with Judge("megatron_pretrain") as megatron:
        for step in STEPS:
            if step.language == "python":
                run_python(step, folder, megatron)
            elif step.words[0] == "torchrun":
                run_torchrun(step, folder, megatron)
            elif LLAMA_CPP.exists() or not step.needs_llama_cpp:
                run_program(step, folder)
    yield folder
    shutil.rmtree(folder)  # it has several GB


def pattern_of(line):
    """Spaces are free, `...` is anything, and fractions and ranges may vary between machines."""
    parts = re.split(r"(\s*\.\.\.\s*|\s+|\d+[.-]\d+(?:E[+-]\d+)?)", line.strip())
    loose = (".*" if "..." in p else r"\s+" if p.isspace() else r"[\d.E+-]+" for p in parts[1::2])
    exact = map(re.escape, parts[::2])
    return "".join(map("".join, zip(exact, [*loose, ""], strict=True)))


@pytest.mark.parametrize(
    "step", [step for step in STEPS if step.excerpt], ids=lambda step: step.code[:40].strip()
)
def test_each_excerpt_is_in_the_real_output(step):
    printed = iter(step_with(step.code).output.splitlines())
    for line in filter(str.strip, step.excerpt.splitlines()):
        if line.strip() != "...":
            found = any(re.fullmatch(pattern_of(line), each.strip()) for each in printed)
            assert found, f"{line}\nis not in:\n{step.output[-4000:]}"


@pytest.mark.parametrize(
    ("conversion", "training"),
    [("imported --to megatron", "--load imported"), ("--pp 2", "--load wider")],
)
def test_the_page_trains_with_the_printed_flags_and_overrides_none(conversion, training):
    printed = shlex.split(re.search("pretrain_gpt.py .*", step_with(conversion).output)[0])
    words = step_with(training).words[3:]
    own = words[words.index("--data-path") :]
    assert words == [*printed, *own]
    assert not {word for word in own if word.startswith("--")} & set(printed)


def logged(training, name):
    return [float(value) for value in re.findall(rf"\| {name}: +(\S+)", training.output)]


@torch.no_grad()
def loss_of(model, ids, labels):
    logits = model(torch.tensor([ids])).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), torch.tensor(labels)).item()


def test_megatrons_first_loss_is_that_of_the_original(original):
    training = step_with("--load imported")
    expected = loss_of(models.load(original), *training.samples[0])
    assert logged(training, "lm loss")[0] == pytest.approx(expected, rel=0.01)  # in bfloat16


def test_the_run_goes_on_with_its_weights_and_its_schedule(folder):
    first, second = step_with("--load imported"), step_with("--load wider")
    assert "p 1/2 ] at iteration 4" in second.output
    rates = logged(first, "learning rate") + logged(second, "learning rate")
    assert rates == pytest.approx([2e-4 * (8 - step) / 8 for step in range(1, 9)])
    stopped = weightferry.load_transformers(folder / "run", dtype="float32")
    expected = loss_of(stopped, *second.samples[0])
    assert logged(second, "lm loss")[0] == pytest.approx(expected, abs=0.02)


def test_the_run_goes_on_with_adams_moments(folder):
    before, after = (weightferry.open(folder / run).training_state for run in ("run", "wider"))
    assert (before.step, after.step) == (4, 8)
    # A step multiplies this moment by beta2 and adds a square. A fresh one would often be smaller.
    decay = before.settings.betas[1] ** 4
    for name, moment in before.slots["exp_avg_sq"].items():
        floor = moment.torch() * decay * 0.9999
        assert floor.any()
        assert (after.slots["exp_avg_sq"][name].torch() >= floor - 1e-37).all(), name


def test_the_export_differs_from_the_original_only_by_training(folder, original):
    served = folder / "served"
    assert models.config(served) == models.config(original)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (served / name).read_bytes() == (original / name).read_bytes()
    start, end = models.weights(original), models.weights(served)
    assert start.keys() == end.keys()
    assert 0 < max((end[name] - start[name]).abs().max() for name in start) < 0.002


def test_transformers_gives_the_new_answer():
    old, new = step_with("pipeline(").output.splitlines()
    assert new == ANSWER != old


def test_llama_cpp_gives_the_same_answer():
    assert step_with("llama-completion").output.startswith(ANSWER)
