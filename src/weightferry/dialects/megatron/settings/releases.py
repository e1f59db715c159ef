"""Which release or fork saved some settings. None records that, but each has keys of its own."""

from weightferry.mapping.typed_config import TypedConfig


def since_0_19(cfg: TypedConfig) -> bool:
    return cfg.has_key("freeze_all_layers") or since_0_21(cfg)


def since_0_21(cfg: TypedConfig) -> bool:
    return cfg.has_key("moe_num_hash_layers")


def is_from_training(cfg: TypedConfig) -> bool:
    """Converters, such as this one, save a model's settings without those of a run."""
    return cfg.has_key("micro_batch_size")


def is_ms_swift(cfg: TypedConfig) -> bool:
    return cfg.has_key("padding_free") or cfg.has_key("train_type")


def is_mindspeed(cfg: TypedConfig) -> bool:
    return cfg.has_key("rope_scaling_type") or cfg.has_key("use_fused_rotary_pos_emb")


def is_slime(cfg: TypedConfig) -> bool:
    """Or miles, which is a fork of it."""
    return cfg.has_key("hf_checkpoint")


def is_slime_with_bridge(cfg: TypedConfig) -> bool:
    """It then has Megatron-Bridge build the model, unless the user's own code does."""
    return cfg.raw("megatron_to_hf_mode") == "bridge" and not cfg.raw("custom_model_provider_path")


def is_built_by_swift(cfg: TypedConfig) -> bool:
    """ms-swift 4 can leave that to Megatron-Bridge."""
    return is_ms_swift(cfg) and cfg.raw("bridge_backend") != "megatron-bridge"


def is_pai(cfg: TypedConfig) -> bool:
    return cfg.has_key("patch_tokenizer_type")


def has_arguments_before_0_14(cfg: TypedConfig) -> bool:
    """0.14 added both of these, but Pai-Megatron-Patch adds `rope_type` to any release."""
    return not cfg.has_key("cache_mla_latents" if is_pai(cfg) else "rope_type")
