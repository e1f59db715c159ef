"""Has Megatron-LM follow a report, and compares the outcome with transformers."""

import numpy as np
import pytest

from support import models

TOLERANCE = 1e-5
BRIDGE_LOADER = "megatron.bridge.training.model_load_save.load_megatron_model"


def flags_of(report):
    script, _, flags = report.how_to_load.partition(" ")
    assert script == "pretrain_gpt.py"
    return flags


def error_in(judge, report, reference, ranks=1, extra=""):
    """Over all the logits of a training step, those of the padding included."""
    return error_with(judge, f"{flags_of(report)} {extra}", reference, ranks)


def error_with(judge, flags, reference, ranks=1, **options):
    judge("validate", flags=flags, world_size=ranks, **options)
    step = judge("train", flags=flags, ids=models.IDS, ranks=ranks, **options)
    found = np.array(step["logits"])
    assert step["losses"] == [pytest.approx(models.loss(found), rel=1e-5)]
    return models.error(found, models.with_padding(models.logits(reference), found.shape[-1]))
