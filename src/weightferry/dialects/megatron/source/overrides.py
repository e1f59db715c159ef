"""The fields of megatron-core's config that a run changed in a model built from its base.

ms-swift 4 saves only the changed ones, and verl the whole config.
"""

import shlex

import msgspec

from weightferry.dialects.megatron import providers
from weightferry.dialects.megatron.bridge import provided
from weightferry.dialects.megatron.settings import model_config, rope_limits
from weightferry.errors import show
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.compare import real_differences

VERL_CONFIG = "transformer_config.json"

# The tensors or the base know these better. verl leaves `activation_func` out, without which the
# switches of its kernels mean nothing.
_NOT_FROM_VERL = """
    seq_length vocab_size share_embeddings_and_output_weights mtp_num_layers
    moe_shared_expert_gate bias_activation_fusion use_te_activation_func
"""
# What means the same in every class that verl's bridges build a model from.
_IN_EVERY_CLASS = "moe_router_", "moe_expert_", "moe_apply_probs_on_input", "layernorm_epsilon"
_EARLY_LENGTH = "max_position_embeddings"


def of_verl(base: Architecture, saved: Values) -> Values:
    """Those fields of verl's file that can be compared with the base."""
    has_own_fields = providers.chosen_for(base) or any(
        (base.linear_attention_layers, base.has_single_blocks, base.indexed_attention)
    )
    if has_own_fields:
        return {key: value for key, value in saved.items() if key.startswith(_IN_EVERY_CLASS)}
    return {key: value for key, value in saved.items() if key not in _NOT_FROM_VERL.split()}


def changes(base: Architecture, fields: Values, cfg: TypedConfig) -> Values:
    """The features that these fields change. `cfg` is the file that has them."""
    provider = providers.chosen_for(base)
    table = provided.table(provider) if provider else model_config.BRIDGE_TABLE
    written = table.write(base)
    # Against the base as Megatron states it, so that what it cannot state is no change.
    plain = TypedConfig(written, cfg.where, corrections=cfg.corrections)
    before = table.architecture(plain, vocab_size=1)
    if {"kv_lora_rank", _EARLY_LENGTH} <= fields.keys():  # a release before 0.14 has only this name
        written.pop(f"original_{_EARLY_LENGTH}", None)
    changed = TypedConfig(written | fields, cfg.where, cfg.findings, cfg.corrections)
    after = table.architecture(changed, vocab_size=1)
    if "position_embedding_type" in fields:
        after = rope_limits.as_computed(after, changed, provider, has_pattern=False)
    return {name: getattr(after, name) for name in real_differences(before, after)}


def object_to_changes(base: Architecture, fields: Values, cfg: TypedConfig) -> None:
    """For weights that a run has exported itself, with the base's config."""
    for name, value in changes(base, fields, cfg).items():
        setting = shlex.quote(f"{name}={msgspec.json.encode(value).decode()}")
        cfg.findings.object_to(
            name,
            f"By {cfg.where} the run computed with {name} = {show(value)}, but the config beside "
            f"its weights has {show(getattr(base, name))}. To export what was trained, pass --set "
            f"{setting}.",
        )
