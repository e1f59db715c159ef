"""Advice for the runs of Megatron's forks, and for models that its classes would run otherwise."""

import json

from support import fork_runs

from advice.following import Refused
from advice.inputs import edit_json


def _with_text_settings(make, name, **changes):
    source = make.sample(f"families/{name}", "expected_hf")
    text = json.loads((source / "config.json").read_text())["text_config"]
    return edit_json(source, text_config=text | changes)


def yarn_on_a_part_of_each_head(make):
    source = make.sample("families/qwen3_next", "expected_hf")
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    edit_json(source, rope_parameters=None, rope_scaling=rope, partial_rotary_factor=0.25)
    return Refused(make.convert(source, "--to", "megatron"))


def image_that_is_longer_than_the_window(make):
    source = _with_text_settings(make, "gemma3", sliding_window=3)
    return Refused(make.convert(source, "--to", "megatron"))


def slime_with_a_model_from_bridge(make):
    run = fork_runs.with_args(base := make.llama(), make.new(), fork_runs.SLIME)
    return Refused(make.convert(run), {"--base": base})


def tokens_that_ms_swift_added(make):
    args = fork_runs.SWIFT | {"new_special_tokens": ["w78"]}
    run = fork_runs.with_args(base := make.llama(), make.new(), args)
    command = make.convert(run, "--base", base, "--tokenizer", make.tokenizer(78))
    return Refused(command, {"DIR": make.tokenizer(79)})


def override_beside_weights_that_verl_exported(make):
    actor = fork_runs.of_verl(make.mixtral(), make.new(), {"moe_router_topk": 1}, exported=True)
    return Refused(make.convert(actor))
