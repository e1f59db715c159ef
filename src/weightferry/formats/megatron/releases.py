"""Which release or fork saved some settings. None records that, but each has keys of its own."""

from weightferry.model.stated import Stated


def since_0_19(stated: Stated) -> bool:
    return stated.has_key("freeze_all_layers") or since_0_21(stated)


def since_0_21(stated: Stated) -> bool:
    return stated.has_key("moe_num_hash_layers")


def is_from_training(stated: Stated) -> bool:
    """Converters, such as this one, save a model's settings without those of a run."""
    return stated.has_key("micro_batch_size")


def is_ms_swift(stated: Stated) -> bool:
    return stated.has_key("padding_free") or stated.has_key("train_type")


def is_mindspeed(stated: Stated) -> bool:
    return stated.has_key("rope_scaling_type") or stated.has_key("use_fused_rotary_pos_emb")


def is_slime(stated: Stated) -> bool:
    """Or miles, which is a fork of it."""
    return stated.has_key("hf_checkpoint")
