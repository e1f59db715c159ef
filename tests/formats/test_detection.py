"""A source or a format that is named wrongly gets the right name in the message."""

import re

import pytest

import weightferry
from weightferry import DamagedError, UsageError


@pytest.mark.parametrize(
    ("to", "given", "meant"),
    [
        ("megatron", ".", "run"),
        ("megatron", "run/release/__0_0.distcp", "run/release"),
        ("megatron-torch", "run/release/mp_rank_00", "run/release"),
        ("megatron-torch", "run/release/mp_rank_00/model_optim_rng.pt", "run/release"),
        ("nemo", "run/context", "run"),
        ("nemo", "run/weights", "run"),
    ],
)
def test_a_folder_too_high_or_too_deep(to, given, meant, saved, tmp_path):
    weightferry.convert(saved("llama"), tmp_path / "run", to)
    with pytest.raises(UsageError, match=rf"(mean|Name) {re.escape(str(tmp_path / meant))}[.?]"):
        weightferry.open(tmp_path / given)


@pytest.mark.parametrize("given", ["org/Model-1.5B", "https://huggingface.co/org/Model-1.5B"])
def test_a_hub_model_without_its_scheme(given):
    with pytest.raises(UsageError, match=r"write hf://org/Model-1\.5B$"):
        weightferry.open(given)


def test_an_unknown_format_gets_the_list(saved, out):
    with pytest.raises(UsageError, match=r"cerebras, fsdp, hf, megatron, .* cs-1\.9 to cs-2\.10"):
        weightferry.convert(saved("llama"), out, "onnx")


def test_an_unfinished_nemo_folder_is_not_told_to_choose_an_iteration(saved, tmp_path):
    weightferry.convert(saved("llama"), tmp_path / "n", "nemo")
    (tmp_path / "n/weights/metadata.json").unlink()
    with pytest.raises(DamagedError, match=r"no metadata\.json.*save the checkpoint"):
        weightferry.open(tmp_path / "n")
