"""`inspect` and `open` describe an adapter without its base model."""

import json
import shutil

import pytest
from support import samples
from support.command import run

import weightferry


@pytest.fixture(scope="module")
def bridge_adapter():
    return samples.folders("forks")["bridge_expert_lora_etp2"] / "checkpoint"


@pytest.fixture(scope="module")
def peft_adapter(bridge_adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    weightferry.convert(bridge_adapter, folder, base=bridge_adapter.parent / "base")
    return folder


def edited(adapter, folder, **changes):
    file = shutil.copytree(adapter, folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def test_bridges_adapter_is_described_in_its_own_names(bridge_adapter):
    described = json.loads(run("inspect", bridge_adapter, "--json").stdout)
    expected = {"kind": "LoRA", "rank": 2, "alpha": 8, "targets": ["linear_fc2"]}
    assert expected.items() <= described["adapter"].items()
    assert described["adapter"]["base_model"] == "base"
    assert described["adapter"]["bytes"] == 4 * described["parameters"] > 0
    assert described["architecture"] is None


def test_a_peft_adapter_is_described(peft_adapter, tmp_path):
    changes = {"r": 4, "lora_alpha": 16, "rank_pattern": {"w2": 2}, "use_rslora": True}
    folder = edited(peft_adapter, tmp_path / "lora", base_model_name_or_path="org/name", **changes)
    shown = run("inspect", folder, "--tensors").stdout
    rows = {" ".join(line.split()) for line in shown.splitlines()}
    assert {"Adapter rsLoRA", "Base model org/name", "Rank 4, but 2 for w2", "Alpha 16"} <= rows
    assert ".lora_A.weight" in shown


def test_open_gives_the_tensors_of_the_peft_folder(bridge_adapter, peft_adapter):
    theirs = weightferry.open(bridge_adapter, base=bridge_adapter.parent / "base")
    ours = weightferry.open(peft_adapter)
    assert ours.config == theirs.config
    assert ours.adapter.targets == sorted({name.split(".")[-3] for name in ours.weights})
    values = [{name: t.tobytes() for name, t in side.stream("numpy")} for side in (ours, theirs)]
    assert values[0] == values[1]


def test_an_open_adapter_is_no_model(peft_adapter, out):
    opened = weightferry.open(peft_adapter)
    with pytest.raises(weightferry.UsageError, match="needs a whole model"):
        weightferry.diff(opened, opened)
    with pytest.raises(weightferry.UsageError, match="PEFT adapter already"):
        weightferry.convert(opened, out)


def test_a_variant_that_cannot_be_merged_is_described_with_its_refusal(peft_adapter, tmp_path):
    folder = edited(peft_adapter, tmp_path / "dora", use_dora=True)
    described = json.loads(run("inspect", folder, "--json").stdout)
    assert described["adapter"]["kind"] == "DoRA"
    assert "use_dora" in described["refusals"][0]
    with pytest.raises(weightferry.RefusedError, match="use_dora"):
        weightferry.open(folder)
