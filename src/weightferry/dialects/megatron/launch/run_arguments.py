"""The arguments of a Megatron run that change how its training goes on.

An argument is carried to the run that continues, or it is known to be irrelevant to training.
Any other that is switched on is named in the report.
"""

import re
from collections.abc import Mapping
from typing import Any

from weightferry.dialects.megatron.launch import irrelevant_arguments
from weightferry.mapping.settings import Values

# What is carried, with Megatron-LM's default, by the section of Megatron-Bridge's config.
SECTIONS: dict[str, Values] = {
    "train": {
        **dict.fromkeys(("global_batch_size", "train_iters", "train_samples")),
        **dict.fromkeys(("rampup_batch_size", "step_batch_size_schedule", "iterations_to_skip")),
        "decrease_batch_size_if_needed": False,
    },
    "optimizer": {
        **dict.fromkeys(("lr", "decoupled_lr", "decoupled_min_lr", "loss_scale")),
        **dict.fromkeys(("rmsnorm_weight_decay_mult", "embedding_min_norm")),
        "min_lr": 0.0,
        "weight_decay": 0.01,
        "apply_wd_to_qk_layernorm": False,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_eps": 1e-8,
        "clip_grad": 1.0,
        "dsa_indexer_clip_grad": None,
        "grad_norm_skip_threshold": float("inf"),
        "initial_loss_scale": 2**32,
        "min_loss_scale": 1.0,
        "loss_scale_window": 1000,
        "hysteresis": 2,
    },
    "scheduler": {
        **dict.fromkeys(("lr_decay_iters", "lr_wsd_decay_iters", "lr_warmup_fraction")),
        **dict.fromkeys(("lr_decay_samples", "lr_wsd_decay_samples", "max_steps")),
        **dict.fromkeys(("start_weight_decay", "end_weight_decay", "step_lr_rescale_schedule")),
        "lr_decay_style": "linear",
        "lr_wsd_decay_style": "exponential",
        "lr_warmup_iters": 0,
        "lr_warmup_samples": 0,
        "lr_warmup_init": 0.0,
        "step_lr_rescale_warmup_samples": 0,
        "weight_decay_incr_style": "constant",
    },
    "rng": {"seed": 1234},
    "model": {
        "hidden_dropout": 0.1,
        "attention_dropout": 0.1,
        "calculate_per_token_loss": False,
        "moe_router_load_balancing_type": "aux_loss",
        "moe_aux_loss_coeff": 0.0,
        "moe_z_loss_coeff": None,
        "moe_input_jitter_eps": None,
        "moe_router_bias_update_rate": 0.001,
        "moe_router_quantile_balancing_ema": 0.0,
        "moe_router_quantile_balancing_estimation_scope": "micro_batch",
        "moe_router_qb_num_bins": 1000,
        "mtp_loss_scaling_factor": 0.1,
        "mtp_ce_loss_weight": 1.0,
        "mtp_kl_loss_weight": 0.0,
        "mtp_kd_logit_temperature": 1.0,
        "mtp_kd_loss_scale": None,
        "mtp_normalize_loss_by_main_tokens": False,
        "mtp_detach_heads": False,
        "freeze_base_model_for_mtp": False,
        "freeze_language_model": False,
        "freeze_vision_model": False,
        "freeze_vision_projection": False,
        "dsa_indexer_loss_coeff": None,
        "dsa_indexer_use_sparse_loss": False,
        "qk_clip": False,
        "qk_clip_alpha": 0.5,
        "qk_clip_threshold": 100,
    },
    "dataset": {
        "seq_length": None,
        "eod_mask_loss": False,
        "reset_position_ids": False,
        "reset_attention_mask": False,
        "dataloader_inter_document_masking": False,
    },
}
DEFAULTS = {name: value for section in SECTIONS.values() for name, value in section.items()}

# Megatron-LM has no flags for these.
ONLY_IN_BRIDGE = frozenset(
    {
        *("dsa_indexer_clip_grad", "grad_norm_skip_threshold"),
        *("freeze_language_model", "freeze_vision_model", "freeze_vision_projection"),
    }
)
# Bridge has no use for these, or takes them from the dataset that the user brings.
ONLY_IN_SCRIPTS = frozenset(
    {
        *("step_batch_size_schedule", "step_lr_rescale_schedule", "step_lr_rescale_warmup_samples"),
        *(SECTIONS["dataset"].keys() - {"seq_length"}),
    }
)
# Arguments that are not carried, and that ask for nothing at these values.
_USUAL = {"data_sharding": True, "dataloader_type": "single"}
# A model's config has hundreds of fields, which were checked when the model was read.
_SPEAKS_OF_TRAINING = re.compile(r"loss|dropout|freeze|noise|jitter|^fp[48]$")


def carried(args: Mapping[str, Any]) -> Values:
    return {name: args[name] for name in DEFAULTS if args.get(name) not in (None, [])}


def changed(values: Mapping[str, Any]) -> Values:
    """Those that differ from what a run has without being told."""
    usual = DEFAULTS | _USUAL

    def differs(name: str, value: Any) -> bool:
        if isinstance(value, list) and len(value) == 1:  # some flags take one value or several
            value = value[0]
        if usual.get(name) is None:
            return bool(value) or (name in usual and value == 0)
        return value is not None and value != usual[name]

    return {name: value for name, value in values.items() if differs(name, value)}


def not_carried(args: Mapping[str, Any]) -> Values:
    others = (name for name in args if name not in DEFAULTS)
    return changed({name: args[name] for name in others if not irrelevant_arguments.has(name)})


def of_model_config(values: Mapping[str, Any]) -> Values:
    """The fields of a model's config that are about its training."""
    return {
        name: value
        for name, value in values.items()
        if name in SECTIONS["model"] or _SPEAKS_OF_TRAINING.search(name)
    }
