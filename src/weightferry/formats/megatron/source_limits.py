"""Where Megatron's scripts or releases depart from the model that its settings describe.

The target is megatron-core's model, so these are lines in the report and not refusals.
"""

from collections.abc import Iterator

from weightferry.model import Architecture
from weightferry.model.architecture import LATENT_NORM_EPS
from weightferry.model.rope import Llama3Scaling


def about_source(a: Architecture, *, legacy_model: bool) -> Iterator[str]:
    yield from _recorded_but_ignored(a, legacy_model=legacy_model)
    yield from about_latent_norms(a)
    if a.router_scales_input and a.layers_without_rope and not a.plain_attention_length:
        yield (
            "Megatron runs Llama 4 without its attention chunks and temperature, which act from "
            "about position 8192. So does the output, unless weightferry.json or --base has them."
        )


def about_latent_norms(a: Architecture) -> Iterator[str]:
    if a.latent_attention and a.norm_eps != LATENT_NORM_EPS:
        yield (
            f"Megatron's latent norms use the model's epsilon, {a.norm_eps:g}. Those of "
            f"transformers use {LATENT_NORM_EPS:g} whatever the config says."
        )


def _recorded_but_ignored(a: Architecture, *, legacy_model: bool) -> Iterator[str]:
    if isinstance(a.rope_scaling, Llama3Scaling) and legacy_model:
        yield "Upstream's legacy model records --use-rope-scaling but computes without it."
    elif isinstance(a.rope_scaling, Llama3Scaling) and a.rope_scaling.factor != 8:
        yield (
            f"The RoPE scaling factor is {a.rope_scaling.factor:g}. The stock pretrain_gpt.py of "
            "Megatron 0.11 to 0.19 records --rope-scaling-factor but trains with 8."
        )
    if legacy_model and a.positions == "rope" and a.rope_theta != 10000:
        yield (
            f"The RoPE base is {a.rope_theta:,.0f}. Upstream's legacy model records --rotary-base "
            "but computes with 10000; many forks do apply it."
        )
