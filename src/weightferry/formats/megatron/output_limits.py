"""Where Megatron's scripts or releases depart from the model that its settings describe.

The target is megatron-core's model, so these are lines in the report and not refusals.
"""

from collections.abc import Iterator

from weightferry.model import Architecture
from weightferry.model.architecture import LATENT_NORM_EPS
from weightferry.model.rope import LinearScaling, Llama3Scaling, YarnScaling


def about_output(a: Architecture, *, legacy_model: bool) -> Iterator[str]:
    yield from _recorded_but_ignored(a, legacy_model=legacy_model)
    yield from about_latent_norms(a)
    scaling = a.rope_scaling
    linear = scaling.factor if isinstance(scaling, LinearScaling) else 1
    flags = {"rotary-base": a.rope_theta, "rotary-seq-len-interpolation-factor": linear}
    for flag, value in flags.items():
        if value % 1:
            yield (
                f"pretrain_gpt.py takes only a whole number for --{flag}, and rounding {value} "
                "would give another model. Set it in `args`, or use Megatron-Bridge."
            )
    if not a.latent_attention:
        return
    if isinstance(scaling, YarnScaling) and (scaling.beta_fast, scaling.beta_slow) != (32, 1):
        yield (
            f"YaRN has beta_fast {scaling.beta_fast:g} and beta_slow {scaling.beta_slow:g}. "
            "Megatron-Bridge reads them from run_config.yaml. With latent attention, "
            "pretrain_gpt.py has no flags for them, and trains another model with 32 and 1. Before "
            "it builds the model, add: "
            f"args.beta_fast, args.beta_slow = {scaling.beta_fast:g}, {scaling.beta_slow:g}"
        )
    if not a.q_lora_rank:
        yield (
            "Without a query bottleneck, Megatron-LM 0.21 puts a norm before linear_q_proj that "
            "this model does not have, and so will not load it. Megatron-Bridge and "
            "megatron-core 0.14 do not add one."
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
