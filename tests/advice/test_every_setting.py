"""Spoils each setting of each kind of config in turn, and follows whatever flag is advised."""

import copy
import json

import pytest
import yaml

from advice import following
from advice.following import Refused
from advice.inputs import Inputs

SPOILT = ["nonsense", None]


def _config(make, source):
    return source / "config.json", make.convert(source), ()


def _params(make, name):
    source = make.sample(name)
    return next(source.glob("*.yaml")), make.convert(source), ("model",)


def _run_config(make):
    source = make.sample("megatron/bridge_llama_v080")
    return next(source.rglob("run_config.yaml")), make.convert(source), ("model",)


def _nemo(make):
    source = make.sample("nemo/mixtral")
    return source / "context/model.yaml", make.convert(source), ("config",)


def _base(make):
    source = make.converted(base := make.llama(), "cerebras")
    (source / "weightferry.json").unlink()
    return base / "config.json", make.convert(source, "--base", base), ()


def _adapter(make):
    adapter = make.adapter(lora_alpha=4, use_rslora=False, rank_pattern={})
    return adapter / "adapter_config.json", make.convert(make.llama(), "--lora", adapter), ()


# Each gives a file, a command that reads it, and the path to the settings within it.
KINDS = {
    "llama": lambda make: _config(make, make.sample("cerebras/cs210_llama3_bf16", "expected_hf")),
    "mixtral": lambda make: _config(make, make.mixtral()),
    "gemma2": lambda make: _config(make, make.sample("cerebras/cs210_gemma2", "expected_hf")),
    "llama4": lambda make: _config(make, make.sample("nemo/llama4_text_a", "expected_hf")),
    "params": lambda make: _params(make, "cerebras/cs21_mup_old"),
    "params_of_experts": lambda make: _params(make, "cerebras/cs210_mixtral"),
    "run_config": _run_config,
    "nemo": _nemo,
    "base": _base,
    "adapter": _adapter,
}


def _at(document, path):
    for key in path:
        document = document[key]
    return document


@pytest.mark.parametrize("kind", KINDS)
def test_set_with_the_right_value_mends_a_spoilt_setting(kind, tmp_path):
    file, command, path = KINDS[kind](Inputs(tmp_path))
    command.append("--dry-run")
    assert following.refusal_of(command) is None
    load, dump = (json.loads, json.dumps) if file.suffix == ".json" else (yaml.safe_load, yaml.dump)
    whole, refusals, stuck = load(file.read_text()), 0, []
    for key, right in _at(whole, path).items():
        for value in SPOILT:
            spoilt = copy.deepcopy(whole)
            _at(spoilt, path)[key] = value
            file.write_text(dump(spoilt))
            message = following.refusal_of(command) or ""
            refusals += bool(message)
            if "=VALUE" in message or "--accept" in message:
                case = Refused(
                    command,
                    {"VALUE": json.dumps(right), "--set": f"{key}={json.dumps(right)}"},
                    not_for=("--drop",),
                )
                for way in following.ways_out(message, case, command):
                    if still := following.refusal_of(way):
                        stuck.append(f"{key} = {value}: {way[len(command) :]} ends at {still}")
    assert refusals
    assert not stuck, "\n".join(stuck)
