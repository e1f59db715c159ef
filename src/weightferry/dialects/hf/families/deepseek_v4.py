"""DeepSeek-V4. Its releases store DeepSeek's own names, which transformers changes on loading."""

import re
from collections.abc import Mapping, Sequence

from weightferry.dialects.hf import blocks, deepseek_v4_config
from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.family import Family
from weightferry.mapping.rules import Fuse, Rule, renamed_on_loading, under, write_weights
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks.hyper_connections import scale_roles
from weightferry.tensors import Tensor

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_PREDICTION = re.compile(r"model\.mtp\.(\d{1,4})\.")


def _from_stored(name: str, a: Architecture) -> str:
    """The rules have every name under `model.`, and number the prediction layers on."""
    name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
    return _PREDICTION.sub(lambda m: LAYER.format(layer=a.num_hidden_layers + int(m[1])), name)


def _write_tensors(
    rules: Sequence[Rule], weights: Mapping[Weight, Tensor], model: Model
) -> dict[str, Tensor]:
    depth = model.architecture.num_hidden_layers

    def stored(match: re.Match[str]) -> str:
        return match[0] if int(match[1]) < depth else f"mtp.{int(match[1]) - depth}."

    tensors = write_weights(rules, weights, model.architecture)
    return {_LAYER.sub(stored, name).removeprefix("model."): t for name, t in tensors.items()}


def _gates(prefix: str, role: str, *scales: str) -> list[Rule]:
    return [
        Rule(f"{prefix}fn", role),
        Rule(f"{prefix}base", role, part="bias"),
        Rule(f"{prefix}scale", *scales, via=[Fuse()]),
    ]


def hyper_connection_rules() -> list[Rule]:
    """As they are stored, and then as transformers has them in memory."""
    return [
        rule
        for spelling in ("hc_{}_", "{}_hc.")
        for name, branch in (("attn", "attention"), ("ffn", "mlp"))
        for rule in _gates(LAYER + spelling.format(name), f"{branch}_streams", *scale_roles(branch))
    ]


# Within a layer's attention: the role, the stored name, and the name in transformers' memory.
_ATTENTION = """
    q_down                   wq_a.*                      q_a_proj.*
    q_latent_norm            q_norm.*                    q_a_norm.*
    q_up                     wq_b.*                      q_b_proj.*
    kv                       wkv.*                       kv_proj.*
    kv_latent_norm           kv_norm.*                   kv_norm.*
    summary_sinks            attn_sink                   sinks
    out_groups               wo_a.*                      o_a_proj.*
    attention_out            wo_b.*                      o_b_proj.*
    summary_values           compressor.wkv.*            compressor.kv_proj.*
    summary_gate             compressor.wgate.*          compressor.gate_proj.*
    summary_positions        compressor.ape              compressor.position_bias
    summary_norm             compressor.norm.*           compressor.kv_norm.*
    index_summary_values     indexer.compressor.wkv.*    compressor.indexer.kv_proj.*
    index_summary_gate       indexer.compressor.wgate.*  compressor.indexer.gate_proj.*
    index_summary_positions  indexer.compressor.ape      compressor.indexer.position_bias
    index_summary_norm       indexer.compressor.norm.*   compressor.indexer.kv_norm.*
    index_q                  indexer.wq_b.*              compressor.indexer.q_b_proj.*
    index_weights            indexer.weights_proj.*      compressor.indexer.scorer.weights_proj.*
"""
_ROWS = [line.split() for line in _ATTENTION.strip().splitlines()]

_STORED = [
    Rule("model.embed.*", "embedding"),
    Rule("model.head.*", "head"),
    *_gates("model.hc_head_", "stream_join", "stream_join_scale"),
    *hyper_connection_rules(),
    *under(
        LAYER,
        Rule("attn_norm.*", "attention_norm"),
        *(Rule(f"attn.{stored}", role) for role, stored, _ in _ROWS),
        # Some releases of transformers save these two names instead.
        Rule("attn.indexer.scorer.weights_proj.*", "index_weights"),
        Rule("attn.norm.*", "kv_latent_norm"),
        Rule("ffn_norm.*", "mlp_norm"),
        Rule("ffn.gate.*", "router"),
        Rule("ffn.gate.bias", "router_bias"),
        Rule("ffn.gate.tid2eid", "token_experts"),
        Rule("enorm.*", "next_embedding_norm"),
        Rule("hnorm.*", "next_hidden_norm"),
        Rule("e_proj.*", "next_embedding_projection"),
        Rule("h_proj.*", "next_hidden_projection"),
        Rule("norm.*", "next_final_norm"),
        *_gates("hc_head_", "next_stream_join", "next_stream_join_scale"),
    ),
    *blocks.mlp("ffn.experts.{expert}.", "expert_", "w1 w3 w2"),
    *blocks.mlp("ffn.shared_experts.", "shared_", "w1 w3 w2"),
]
_IN_MEMORY = [
    *_gates("model.hc_head.hc_", "stream_join", "stream_join_scale"),
    *(Rule(f"{LAYER}self_attn.{name}", role) for role, _, name in _ROWS),
    Rule(LAYER + "mlp.gate.e_score_correction_bias", "router_bias"),
    Rule(LAYER + "mlp.gate.tid2eid", "token_experts"),
    *blocks.mlp("mlp.shared_experts.", "shared_"),
    *blocks.EXPERT_RULES,
    *blocks.DECODER_RULES,
]

DEEPSEEK_V4 = Family(
    model_type="deepseek_v4",
    causal_class="DeepseekV4ForCausalLM",
    bare_class="DeepseekV4Model",
    classifiers={},
    prefix="",
    defaults=deepseek_v4_config.DEFAULTS,
    settings=deepseek_v4_config.SETTINGS,
    rules=[*renamed_on_loading(*_STORED), *_IN_MEMORY],
    from_stored=_from_stored,
    write_tensors=_write_tensors,
    admits=lambda a: a.compressed_attention and a.num_experts > 0,
)

FAMILIES = [DEEPSEEK_V4]
