"""Where Megatron's scripts or releases depart from the model that its settings describe.

The target is megatron-core's model, so these are lines in the report and not refusals.
"""

from collections.abc import Iterator

from weightferry.model import Architecture
from weightferry.model.rope import Llama3Scaling, YarnScaling


def doubts(a: Architecture, *, legacy_model: bool) -> Iterator[str]:
    scaling = a.rope_scaling
    if isinstance(scaling, Llama3Scaling) and scaling.factor != 8:
        yield (
            f"The RoPE scaling factor is {scaling.factor:g}. The stock pretrain_gpt.py of "
            "Megatron 0.11 to 0.19 records --rope-scaling-factor but trains with 8."
        )
    if legacy_model and a.positions == "rope" and a.rope_theta != 10000:
        yield (
            f"The RoPE base is {a.rope_theta:,.0f}. Upstream's legacy model records --rotary-base "
            "but computes with 10000; many forks do apply it."
        )
    if a.router_scales_input and a.layers_without_rope:
        yield (
            "Megatron has neither Llama 4's attention chunks nor its temperature, which act from "
            "about position 8192. An export has them only if weightferry.json or --base does."
        )
    if not a.latent_attention:
        return
    if isinstance(scaling, YarnScaling) and (scaling.beta_fast, scaling.beta_slow) != (32, 1):
        yield (
            f"YaRN has beta_fast {scaling.beta_fast:g} and beta_slow {scaling.beta_slow:g}. "
            "Megatron-Bridge reads them from run_config.yaml. With latent attention, "
            "pretrain_gpt.py has no flags for them: set them in `args`, or it uses 32 and 1."
        )
    if a.norm_eps != 1e-6:
        yield (
            f"Megatron's latent norms use the model's epsilon, {a.norm_eps:g}. Those of "
            "transformers use 1e-6 whatever the config says."
        )
    if not a.q_lora_rank:
        yield (
            "Without a query bottleneck, Megatron 0.21 puts a norm before linear_q_proj that this "
            "model does not have, and so will not load it. megatron-core 0.14 does not add one."
        )
