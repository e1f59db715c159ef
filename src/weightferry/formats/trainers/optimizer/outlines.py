"""The parameters of each class of transformers 5, in the order of its `named_parameters`.

An outline lists the parts of a module, and each part's own parts follow it in brackets. It has
every part that some model of the class has. Numbers, `weight` and `bias` are left out.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Outline(NamedTuple):
    """`renames` turn the names in a checkpoint into those in memory, one after the other."""

    parts: str
    renames: Mapping[str, str] = {}
    # The norms whose names do not tell Trainer to spare them weight decay, but whose class does.
    layer_norms: tuple[str, ...] = ()


_MLP = "gate_proj up_proj gate_up_proj down_proj"
_EXPERTS = "experts(gate_up_proj gate_up_proj_bias down_proj down_proj_bias)"
_SHARED = f"shared_expert({_MLP}) shared_experts({_MLP}) shared_expert_gate"
_EXPERTS_FIRST = f"{_MLP} {_EXPERTS} gate router {_SHARED}"
_ROUTER_FIRST = f"{_MLP} gate router {_EXPERTS} {_SHARED}"
_NORMS = (
    "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"
)
_LATENT = "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj"
_INDEXER = "indexer(index_kpool_compress_ape index_kpool_compress_gate wq_b wk k_norm weights_proj)"
_ATTENTION = f"sinks q_proj k_proj v_proj {_LATENT} o_proj qkv_proj {_INDEXER} q_norm k_norm"
_HEADS = "lm_head score"


def _decoder(mlp: str, mixers: str = f"self_attn({_ATTENTION})") -> str:
    return f"embed_tokens layers({mixers} mlp({mlp}) feed_forward({mlp}) {_NORMS}) norm"


def _text(decoder: str) -> str:
    return f"model({decoder}) {_HEADS}"


def _vision(tower: str, decoder: str, after: str = "") -> str:
    return f"model({tower} language_model({decoder}) {after}) {_HEADS}"


_USUAL, _MIXTRAL = _decoder(_EXPERTS_FIRST), _decoder(_ROUTER_FIRST)
_ERNIE = _decoder(f"{_MLP} gate(moe_statics(e_score_correction_bias)) {_EXPERTS} {_SHARED}")
_DELTA_NET = """linear_attn(dt_bias A_log conv1d in_proj_qkvz in_proj_ba norm out_proj
    in_proj_qkv in_proj_z in_proj_b in_proj_a)"""
_QWEN3_5 = _decoder(_ROUTER_FIRST, f"{_DELTA_NET} self_attn({_ATTENTION})")
_STREAMS = "hc_norm input_mix_weight_down input_mix_weight_up block_inject_weight"
_QWEN4 = f"""embed_tokens layers({_DELTA_NET}
    self_attn(q_proj k_proj v_proj o_proj q_norm k_norm
        indexer(index_qk_proj q_layernorm k_layernorm))
    mlp({_ROUTER_FIRST})
    ple(ple_embedding(ngram_embedding) key_proj value_proj norm_key norm_query norm_conv conv1d)
    attn_hyper_connection({_STREAMS}) mlp_hyper_connection({_STREAMS}))
    hyper_connection_mixer({_STREAMS})"""
_GEMMA4 = f"""embed_tokens layers(self_attn(q_proj q_norm k_norm k_proj v_proj o_proj) mlp({_MLP})
    {_NORMS} per_layer_input_gate per_layer_projection post_per_layer_input_norm
    router(scale per_expert_scale proj) {_EXPERTS}
    post_feedforward_layernorm_1 post_feedforward_layernorm_2 pre_feedforward_layernorm_2)
    norm embed_tokens_per_layer per_layer_model_projection per_layer_projection_norm"""
_NEMOTRON_H = """embeddings layers(norm mixer(dt_bias A_log D conv1d in_proj norm out_proj
    up_proj down_proj q_proj k_proj v_proj o_proj experts(up_proj down_proj) gate
    shared_experts(up_proj down_proj) fc1_latent_proj fc2_latent_proj)) norm_f"""
_CONNECTIONS = "attn_hc(fn base scale) ffn_hc(fn base scale)"
_COMPRESSOR = "position_bias kv_proj gate_proj kv_norm"
_DEEPSEEK_V4 = f"""embed_tokens layers(
    self_attn(sinks q_a_proj q_a_norm q_b_proj kv_proj kv_norm o_a_proj o_b_proj
        compressor({_COMPRESSOR} indexer({_COMPRESSOR} q_b_proj scorer(weights_proj))))
    mlp({_ROUTER_FIRST}) {_NORMS} {_CONNECTIONS}) norm hc_head(hc_fn hc_base hc_scale)"""
_GLM5_NEXT = f"""embed_tokens layers(
    self_attn(q_proj k_proj v_proj conv1d forget_gate(dt_bias A_log f_a_proj f_b_proj) b_proj
        g_a_proj g_b_proj o_norm {_LATENT} o_proj {_INDEXER})
    mlp({_EXPERTS_FIRST}) {_NORMS} {_CONNECTIONS}) norm"""
_GPT2 = "transformer(wte wpe h(ln_1 attn(c_attn c_proj) ln_2 mlp(c_fc c_proj)) ln_f) lm_head score"

_SIGLIP = """vision_tower(embeddings(patch_embedding position_embedding)
    encoder(layers(layer_norm1 self_attn(k_proj v_proj q_proj out_proj) layer_norm2 mlp(fc1 fc2)))
    post_layernorm
    head(probe attention(in_proj_weight in_proj_bias out_proj) layernorm mlp(fc1 fc2)))
    multi_modal_projector(mm_input_projection_weight mm_soft_emb_norm)"""
_PIXTRAL = f"""vision_tower(patch_conv ln_pre transformer(layers(attention_norm feed_forward({_MLP})
    attention(k_proj v_proj q_proj o_proj) ffn_norm)))
    multi_modal_projector(norm patch_merger(merging_layer) linear_1 linear_2)"""
_MERGER = "ln_q mlp norm linear_fc1 linear_fc2"
_QWEN_TOWER = f"""visual(patch_embed(proj) pos_embed
    blocks(norm1 norm2 attn(qkv proj) mlp({_MLP} linear_fc1 linear_fc2))
    merger({_MERGER}) deepstack_merger_list({_MERGER}))"""
_GLM_TOWER = f"""visual(embeddings(position_embedding) patch_embed(proj)
    blocks(norm1 norm2 attn(qkv proj q_norm k_norm) mlp({_MLP}))
    merger(proj post_projection_norm {_MLP}) post_conv_layernorm downsample post_layernorm)"""
_CLIPPED = "q_proj(linear) k_proj(linear) v_proj(linear)"
_GEMMA4_TOWER = f"""vision_tower(patch_embedder(position_embedding_table input_proj)
    encoder(layers(self_attn({_CLIPPED} o_proj(linear) q_norm k_norm)
    mlp(gate_proj(linear) up_proj(linear) down_proj(linear)) {_NORMS})))"""
_AUDIO_MLP = "ffw_layer_1(linear) ffw_layer_2(linear) pre_layer_norm post_layer_norm"
_GEMMA4_AUDIO = f"""audio_tower(
    subsample_conv_projection(layer0(conv norm) layer1(conv norm) input_proj_linear)
    layers(feed_forward1({_AUDIO_MLP}) feed_forward2({_AUDIO_MLP})
        self_attn(per_dim_scale {_CLIPPED} post(linear) relative_k_proj)
        lconv1d(linear_start(linear) linear_end(linear) depthwise_conv1d pre_layer_norm conv_norm)
        norm_pre_attn norm_post_attn norm_out)
    output_proj) embed_vision(embedding_projection) embed_audio(embedding_projection)"""
_LLAMA4 = f"""vision_model(class_embedding positional_embedding_vlm patch_embedding(linear)
    layernorm_pre layernorm_post model(layers(self_attn({_ATTENTION}) mlp(fc1 fc2) {_NORMS}))
    vision_adapter(mlp(fc1 fc2))) multi_modal_projector(linear_1) language_model({_text(_USUAL)})"""

_AS_MLP = {r"\.block_sparse_moe\.": ".mlp."}
_INTO_MODEL = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.(lm_head|score)\.": r"\1.",
    r"^(vision_tower|multi_modal_projector|visual)\.": r"model.\1.",
    r"\.vision_tower\.vision_model\.": ".vision_tower.",
    r"^model\.(embed_tokens|layers|norm)\.": r"model.language_model.\1.",
}
_CONNECTION_NAMES = {r"\.hc_(attn|ffn)_(fn|base|scale)$": r".\1_hc.\2"}
_DEEPSEEK_V4_NAMES = {
    r"^embed\.": "model.embed_tokens.",
    r"^head\.": "lm_head.",
    r"^hc_head_": "model.hc_head.hc_",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn\.gate\.bias$": ".mlp.gate.e_score_correction_bias",
    r"\.ffn\.": ".mlp.",
    r"\.attn\.indexer(\.compressor)?\.": ".attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"\.(attn|compressor|indexer)\.norm\.": r".\1.kv_norm.",
    r"\.attn\.q_norm\.": ".attn.q_a_norm.",
    r"\.attn\.": ".self_attn.",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    **_CONNECTION_NAMES,
}
_HUNYUAN_NAMES = {
    r"\.router\.gate\.": ".gate.",
    r"\.shared_mlp\.": ".shared_experts.",
    r"\.expert_bias$": ".e_score_correction_bias",
}
_FORGET_GATE = {r"\.self_attn\.(dt_bias|A_log|f_[ab]_proj)": r".self_attn.forget_gate.\1"}
_QWEN_NORMS = "norm1", "norm2"

OUTLINES = {
    **dict.fromkeys(
        """deepseek_v3 deepseek_v32 exaone4 gemma gemma2 gemma3_text glm4_moe glm4_moe_lite
        glm_moe_dsa granite llama llama4_text ministral3 mistral olmo3 phi3 qwen2 qwen3 qwen3_moe
        smollm3""".split(),  # noqa: SIM905
        Outline(_text(_USUAL)),
    ),
    **dict.fromkeys(
        ("gpt_oss", "minimax_m2", "mixtral", "olmoe", "qwen2_moe"),
        Outline(_text(_MIXTRAL), _AS_MLP),
    ),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), Outline(_text(_QWEN3_5))),
    "deepseek_v4": Outline(_text(_DEEPSEEK_V4), _DEEPSEEK_V4_NAMES),
    "ernie4_5_moe": Outline(_text(_ERNIE), {r"\.mlp\.moe_statics\.": ".mlp.gate.moe_statics."}),
    "gemma4_text": Outline(_text(_GEMMA4)),
    "gpt2": Outline(_GPT2, layer_norms=("ln_1", "ln_2", "ln_f")),
    "hy_v3": Outline(_text(_MIXTRAL), _HUNYUAN_NAMES),
    "nemotron_h": Outline(
        _text(_NEMOTRON_H), {r"^backbone\.": "model.", r"\.embedding\.": ".embeddings."}
    ),
    "qwen4_exp_text": Outline(_text(_QWEN4)),
    "gemma3": Outline(_vision(_SIGLIP, _USUAL), _INTO_MODEL, ("layer_norm1", "layer_norm2")),
    "gemma4": Outline(_vision(_GEMMA4_TOWER, _GEMMA4, _GEMMA4_AUDIO)),
    "glm4v_moe": Outline(_vision(_GLM_TOWER, _USUAL)),
    "glm5_next": Outline(_vision(_GLM_TOWER, _GLM5_NEXT), _CONNECTION_NAMES | _FORGET_GATE),
    "llama4": Outline(_LLAMA4),
    "mistral3": Outline(_vision(_PIXTRAL, _USUAL), _INTO_MODEL),
    "qwen4_exp": Outline(_vision(_QWEN_TOWER, _QWEN4), {}, _QWEN_NORMS),
    "qwen2_5_vl": Outline(_vision(_QWEN_TOWER, _USUAL), _INTO_MODEL),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe"), Outline(_vision(_QWEN_TOWER, _USUAL), {}, _QWEN_NORMS)
    ),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe"), Outline(_vision(_QWEN_TOWER, _QWEN3_5), {}, _QWEN_NORMS)
    ),
}
