"""Measures a difference between transformers and Megatron that no setting can remove.

In latent attention, Megatron gives the norms of the bottlenecks the model's epsilon. transformers
gives them 1e-6, whatever the config says. Moonlight, GLM-5 and the later releases of Kimi K2 state
1e-5, and are run in both ways. An epsilon matters only to a vector that is nearly as small as its
root, so the weights decide whether the two frameworks compute the same model.
"""

from typing import NamedTuple

import numpy as np

from weightferry.dialects.interface import Dialect
from weightferry.findings import Findings
from weightferry.model import Model, Weight
from weightferry.model.blocks.latent_attention import LATENT_NORM_EPS, LatentAttention
from weightferry.pipeline.input import Input
from weightferry.storage.overlap import at_once
from weightferry.tensors import Reader, Tensor
from weightferry.tensors.arithmetic import Floats, load

# bfloat16, in which these models run, rounds each value of the latent vector by up to this much.
_ROUNDING = 2.0**-8
_SAMPLED_ROWS = 32  # of each projection
_FAMILIES_WITHOUT_THE_DIFFERENCE = ("glm5_next", "glm5_next_text")


class _Latent(NamedTuple):
    block: LatentAttention
    projection: Weight
    size: int


def require_same_latents(found: Input, target: Dialect, findings: Findings) -> None:
    model, source = found.model, found.source.dialect
    a = model.architecture
    # With weightferry.json and no base, the source is an untrained import that goes back.
    returns = target.fixes_latent_norms and model.has_hf_config and not found.request.base
    if (
        a.norm_eps == LATENT_NORM_EPS
        or source.fixes_latent_norms == target.fixes_latent_norms
        or model.family in _FAMILIES_WITHOUT_THE_DIFFERENCE
        or returns
        or "norm_eps" in findings.objected_to
    ):
        return
    latents = [
        _Latent(block, Weight(role, layer=layer), size)
        for layer, block in a.blocks
        if isinstance(block, LatentAttention)
        for role, size in block.bottlenecks().items()
    ]
    changes = at_once(lambda latent: _change(model, latent), latents)
    change, worst = max(zip(changes, latents, strict=True), key=lambda pair: pair[0])
    difference = (
        f"In latent attention, Megatron's norms use the model's epsilon of {a.norm_eps:g}, as "
        f"vLLM's do, and those of transformers always use {LATENT_NORM_EPS:g}."
    )
    if change > _ROUNDING:
        findings.object_to(
            "norm_eps",
            f"{difference} The weights of {worst.projection} are so small that this changes their "
            f"normed output by about {change:.1%}.",
        )
        findings.stop_if_refused()
    elif change:
        findings.note(
            f"{difference} With these weights, that changes a norm's output by about {change:.0e} "
            "of its size at most, which is less than bfloat16 rounds it."
        )


def _change(model: Model, latent: _Latent) -> float:
    """The share by which the two norms' outputs differ, for an input of average direction."""
    block, projection, size = latent
    rows = _values(model.weights[projection].narrow(0, 0, min(size, _SAMPLED_ROWS)))
    if gain := model.weights.get(Weight(block.norm_roles[0], layer=projection.layer)):
        rows = rows * (_values(gain) + block.zero_centered_norms)
    mean_square = float(np.square(rows, dtype=np.float64).sum(axis=1).mean())
    if not 0 < mean_square < np.inf:  # both norms then give the same
        return 0.0
    return abs(1 - float(np.sqrt((mean_square + LATENT_NORM_EPS) / (mean_square + block.norm_eps))))


def _values(tensor: Tensor) -> Floats:
    loaded = load(tensor, (0,) * len(tensor.shape), tensor.shape, Reader())
    return loaded(tuple(slice(0, size) for size in tensor.shape))
