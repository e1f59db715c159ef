"""Llama 4 Scout and Maverick, with their vision tower and without."""

import msgspec

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import DECODER_RULES, LAYER, mlp
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.dialects.hf.spelling import older
from weightferry.mapping.rules import Fuse, Rule, Transpose, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    # Despite its name, this list has a 1 for each layer that does have RoPE.
    listed = features.per_layer("no_rope_layers", int)
    every = cfg.get("no_rope_layer_interval", Size, 4)
    plain = features.layers(lambda i: not listed[i] if listed else (i + 1) % every == 0)
    sparse = cfg.get("moe_layers", set[int])
    step = cfg.get("interleave_moe_layer_step", Size, 1)
    normed = cfg.get("use_qk_norm", bool, True)
    types, chunks = features.per_layer("layer_types", str), features["attention_chunk_size"]
    if types and "chunked_attention" not in types:
        chunks = None
    if types and chunks and features.layers(lambda i: types[i] != "chunked_attention") != plain:
        cfg.object_to("layer_types", types)
    return {
        "attention_chunk_size": chunks,
        "layers_without_rope": plain,
        "qk_l2_norm_layers": features.layers(lambda i: normed and i not in plain),
        "dense_layers": features.layers(
            lambda i: (i + 1) % step if sparse is None else i not in sparse
        ),
        "attn_temperature_floor": cfg.get("floor_scale", Size, 8192)
        if cfg.get("attn_temperature_tuning", int | bool, True)
        else None,
    }


def _write_layers(a: Architecture) -> Values:
    layers = range(a.num_hidden_layers)
    sparse = list(filter(a.has_experts, layers))
    with_rope = [int(layer not in a.layers_without_rope) for layer in layers]
    return {
        # transformers 4 builds the mask of the chunks even if no layer has them.
        "attention_chunk_size": a.attention_chunk_size or a.max_position_embeddings,
        "no_rope_layers": with_rope,
        "layer_types": [
            "chunked_attention" if has and a.attention_chunk_size else "full_attention"
            for has in with_rope
        ],
        "use_qk_norm": bool(a.qk_l2_norm_layers),
        "moe_layers": sparse,
        "interleave_moe_layer_step": next(iter(sparse), 0) + 1,  # vLLM reads only this
        "attn_temperature_tuning": bool(a.attn_temperature_floor),
        "floor_scale": a.attn_temperature_floor or 8192,
    }


def _write_vision(a: Architecture) -> Values:
    assert a.vision
    widths = dict.fromkeys(
        ("projector_input_dim", "projector_output_dim"), a.vision.vision_output_dim
    )
    return {
        "vision_config": {
            "model_type": "llama4_vision_model",
            **msgspec.to_builtins(a.vision),
            **widths,
        }
    }


_TEXT = [
    blocks.SIZES,
    blocks.HEAD_DIM,
    blocks.HIDDEN_ACT,
    blocks.ATTENTION_BIAS,
    rope(5e5),
    Carry("intermediate_size_mlp", "intermediate_size"),
    Carry("intermediate_size", "shared_expert_intermediate_size"),
    Carry("intermediate_size", "moe_intermediate_size"),
    Carry("num_local_experts", "num_experts"),
    Carry("num_experts_per_tok"),
    Carry("attention_chunk_size"),
    Carry("attn_scale", "attn_temperature_scale"),
    Derived(_read_layers, _write_layers),
    Fixed(
        rope_interleaved=True,
        router_score="sigmoid",
        norm_topk_prob=False,
        router_scales_input=True,
    ),
]
_VISION = Derived(
    lambda cfg, _: {"vision": older(cfg.get("vision_config", Values, {}))}, _write_vision
)

_TEXT_RULES = [
    *mlp("feed_forward."),
    *mlp("feed_forward.shared_expert.", "shared_"),
    *under(
        LAYER + "feed_forward.",
        Rule("router.*", "router"),
        Rule("experts.gate_up_proj", "expert_gate", "expert_up", via=[Fuse(), Transpose()]),
        Rule("experts.down_proj", "expert_down", via=[Transpose()]),
    ),
    *mlp("feed_forward.experts.{expert}.", "expert_"),  # as quantised releases have them
    *DECODER_RULES,
]
_VISION_RULES = [
    *under(
        "vision_model.",
        Rule("patch_embedding.linear.*", "vision_patches"),
        Rule("class_embedding", "vision_class"),
        Rule("positional_embedding_vlm", "vision_positions"),
        Rule("layernorm_pre.*", "vision_first_norm"),
        Rule("layernorm_post.*", "vision_final_norm"),
        Rule("vision_adapter.mlp.fc1.*", "vision_adapter_in"),
        Rule("vision_adapter.mlp.fc2.*", "vision_adapter_out"),
    ),
    *under(
        "vision_model." + LAYER,
        Rule("input_layernorm.*", "vision_attention_norm"),
        Rule("self_attn.q_proj.*", "vision_q"),
        Rule("self_attn.k_proj.*", "vision_k"),
        Rule("self_attn.v_proj.*", "vision_v"),
        Rule("self_attn.o_proj.*", "vision_attention_out"),
        Rule("post_attention_layernorm.*", "vision_mlp_norm"),
        Rule("mlp.fc1.*", "vision_up"),
        Rule("mlp.fc2.*", "vision_down"),
    ),
    Rule("multi_modal_projector.linear_1.*", "vision_projector"),
]
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 8192,
}

FAMILIES = [
    Family(
        model_type="llama4_text",
        causal_class="Llama4ForCausalLM",
        bare_class="Llama4TextModel",
        classifiers={},
        defaults=_DEFAULTS,
        settings=_TEXT,
        rules=_TEXT_RULES,
        admits=lambda a: a.num_experts > 0 and not a.vision,
    ),
    Family(
        model_type="llama4",
        text_type="llama4_text",
        causal_class="Llama4ForConditionalGeneration",
        bare_class="",
        prefix="language_model.",
        classifiers={},
        defaults=_DEFAULTS,
        settings=[*_TEXT, _VISION],
        rules=[*under("language_model.", *_TEXT_RULES), *_VISION_RULES],
        admits=lambda a: a.num_experts > 0 and a.vision is not None,
    ),
]
