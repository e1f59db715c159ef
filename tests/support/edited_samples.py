"""Changes to a copy of a family's sample, for what no sample has."""

import re

import torch

from support import models


def add_twelfth_expert(folder):
    """Most samples have eleven, which no ranks can divide. No other size of theirs is eleven."""
    config = folder / "config.json"
    config.write_text(re.sub(r'(experts": )11\b', r"\g<1>12", config.read_text()))
    added = {}
    for name, tensor in models.weights(folder).items():
        if 11 in tensor.shape:
            axis = tensor.shape.index(11)
            added[name] = torch.cat([tensor, -tensor.narrow(axis, 0, 1)], axis)
        elif ".experts.10." in name:
            added[name.replace(".experts.10.", ".experts.11.")] = -tensor
    models.edit_weights(folder, added)


def add_prediction_layer_of_deepseek_v4(folder):
    stored, random = models.weights(folder), torch.Generator().manual_seed(0)
    width = len(stored["norm.weight"])
    like = {
        name.removeprefix("layers.2."): tensor
        for name, tensor in stored.items()
        if name.startswith(("layers.2.", "hc_head_", "norm.")) and "compressor" not in name
    }
    like |= {f"{each}norm.weight": stored["norm.weight"] for each in "eh"}
    like |= {f"{each}_proj.weight": stored["norm.weight"].expand(width, -1) for each in "eh"}
    models.edit_weights(
        folder,
        {f"mtp.0.{n}": torch.randn(t.shape, generator=random).to(t.dtype) for n, t in like.items()},
    )
    models.edit_config(folder, num_nextn_predict_layers=1, compress_ratios=[0, 4, 128, 0])
