"""Refusals about score and value heads, and about models of no known family."""

import numpy as np

from advice.following import Refused
from advice.inputs import edit_json, edit_weights


def _reward_model(make):
    source = make.llama(architectures=["LlamaForSequenceClassification"], num_labels=1)
    score = {"lm_head.weight": None, "score.weight": np.ones((1, 40), np.float16)}
    return edit_weights(source, lambda _: score)


def score_head_for_a_format_without_one(make):
    return Refused(make.convert(_reward_model(make), "--to", "cerebras"))


def score_head_that_no_setting_records(make):
    run = make.converted(_reward_model(make), "megatron")
    (run / "release/common.pt").unlink()
    (run / "release/weightferry.json").unlink()
    return Refused(make.convert(run))


def value_head_for_a_format_without_one(make):
    head = {"v_head.summary.weight": np.ones((1, 40)), "v_head.summary.bias": np.ones(1)}
    source = edit_weights(make.llama(), lambda _: head)
    return Refused(make.convert(source, "--to", "megatron"))


def cast_of_an_unknown_quantisation(make):
    source = edit_json(make.llama(model_type="next_month"), quantization={"bits": 4})
    return Refused(make.convert(source, "--dtype", "float32"))


def adapter_as_fp8(make):
    adapter = make.adapter()
    command = make.convert(adapter, "--base", make.llama(), "--dtype", "fp8")
    return Refused(command, instead=make.convert(make.llama(), "--dtype", "fp8"))
