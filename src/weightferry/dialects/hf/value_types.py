"""The types that transformers 5 demands of the config keys that we only pass on.

It rejects `256.0` for a token id, and `1` for a float. Such values come from tools that keep all
numbers as floats, and from people who edit the file.
"""

from typing import Any, Literal

from weightferry.containers.documents import Document
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.side_files.tokenizer import IMAGE_TOKENS, SPECIAL_IDS


def _keys(kind: object, names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), kind)


_TYPES: dict[str, object] = {
    "eos_token_id": int | list[int],
    "use_bidirectional_attention": bool | Literal["all", "vision"],
    **_keys(list[int], "moe_layers no_rope_layers mlp_only_layers"),
    **dict.fromkeys(IMAGE_TOKENS, int),
    **_keys(
        int,
        """bos_token_id pad_token_id pretraining_tp chunk_size_feed_forward max_window_layers
        sliding_window original_max_position_embeddings no_rope_layer_interval num_mtp_layers
        head_dim qk_head_dim projector_input_dim projector_output_dim""",
    ),
    **_keys(
        float,
        """initializer_range router_aux_loss_coef router_jitter_noise rms_norm_eps norm_eps
        layer_norm_epsilon routed_scaling_factor attn_logit_softcapping final_logit_softcapping
        attn_scale pixel_shuffle_ratio attention_dropout resid_pdrop embd_pdrop attn_pdrop
        summary_first_dropout projector_dropout""",
    ),
    **_keys(
        bool,
        """use_cache output_router_logits output_hidden_states return_dict is_encoder_decoder
        summary_use_proj summary_proj_to_labels reorder_and_upcast_attn add_cross_attention
        scale_attn_by_inverse_layer_idx attention_bias
        multi_modal_projector_bias""",
    ),
}
# For these, null means something else than absent. For the rest, transformers 5 rejects it.
_MAY_BE_NULL = (
    *SPECIAL_IDS,
    *("sliding_window", "max_window_layers", "head_dim", "use_bidirectional_attention"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)


def typed(config: Document) -> Document:
    """Also in the parts of a multimodal config."""
    # `--set` is applied already. With an empty one, an error can still advise it.
    cfg = TypedConfig(config, "config.json", corrections=Corrections({}))

    def convert(key: str, value: Any) -> Any:
        if key in ("text_config", "vision_config") and isinstance(value, dict):
            return typed(value)
        return cfg.get(key, _TYPES[key]) if key in _TYPES else value

    return {
        key: convert(key, value)
        for key, value in config.items()
        if value is not None or key not in _TYPES or key in _MAY_BE_NULL
    }
