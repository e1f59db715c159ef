"""Refusals about MXFP4."""

import numpy as np

from advice.following import Refused
from advice.inputs import edit_weights


def mxfp4_for_another_family(make):
    return Refused(make.convert(make.llama(), "--dtype", "mxfp4"))


def infinity_in_mxfp4(make):
    name = "model.layers.0.mlp.experts.down_proj"
    source = make.converted(make.sample("families/gpt_oss_mxfp4"), "hf", dtype="float16")
    edit_weights(source, lambda tensors: {name: tensors[name] + np.float16("inf")})
    return Refused(make.convert(source, "--dtype", "mxfp4"))


def mxfp4_for_sizes_that_are_no_multiple_of_32(make):
    return Refused(make.convert(make.sample("families/gpt_oss"), "--dtype", "mxfp4"))


def mxfp4_source_that_changes(make):
    release = make.sample("families/gpt_oss_mxfp4", "release_hf")
    return Refused(make.convert(release, "--undo", "gate-up-swapped"))
