"""Tells a mistyped name after `--accept` from one that this source merely does not need.

The second kind is harmless, so that one script can convert many checkpoints.
"""

from weightferry.errors import UsageError, suggestion
from weightferry.findings import Findings
from weightferry.model.architecture import FEATURES

# The names that a run can stop for, other than the features and those in the formats' tables.
_OTHER_NAMES = """
    new_special_tokens
    zeros lora_base expert_bias target_modules pre_tockens tokenizer_class vision_transformer_config
    adapter_config auto_map dim_model_base init_lora_weights layer_types no_rope_layers
    attention_module attention_type nonlinearity pos_scaling_type position_embedding_type
    _target_ activation_func attention_latent_norm_epsilon expert_tensor_parallel_size
    moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_mlp_glu_interleave_size
    moe_router_load_balancing_type moe_shared_expert_glu_interleave_size mscale_all_dim
    qk_layernorm rank_drift rope_scaling_type rotary_scale_factor transformer_layer_spec window_size
    headscale img_w mcore_customization_config modelopt_state multi_query_attention name
    normalize_attention_scores projector_type transformer_block_type trust_remote_code
    layernorm_epsilon lora causal use_biases expert_order llama_4_scaling model_type
    compress_ratios csa_compress_ratios kda_two_stage_gates mhc_norm_eps_inside_sqrt rope_parameters
    use_double_wide_mlp use_rotary_position_embeddings vision_projector_config ple_layer_ids
"""


def reject_unknown(*sources: Findings) -> None:
    """Call this when the sources have been read, since a source can add names of its own."""
    met = {*FEATURES, *(name for findings in sources for name in findings.objected_to)}
    if unmet := [name for findings in sources for name in findings.accept if name not in met]:
        known = met | known_names()
        for name in unmet:
            if name not in known:
                raise UsageError(
                    f"--accept {name} names no setting.{suggestion(name.lower(), known)} "
                    "Use the name that a refusal gives, or leave it out."
                )


def known_names() -> set[str]:
    """This imports the formats, which most runs do not need."""
    from weightferry.dialects.cerebras import settings as cerebras
    from weightferry.dialects.hf.families import by_model_type
    from weightferry.dialects.megatron import providers
    from weightferry.dialects.megatron.bridge import provided
    from weightferry.dialects.megatron.settings import arguments, model_config

    tables = [family.table for family in by_model_type().values()]
    tables += cerebras.TABLE, arguments.TABLE, model_config.NEMO_TABLE
    tables += map(provided.table, providers.every())
    return {*FEATURES, *_OTHER_NAMES.split()}.union(*(table.objections() for table in tables))
