"""The language model of Qwen4-Exp: Qwen3.5 with gated residual streams and an indexer."""

from dataclasses import replace

from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.families.qwen3_5 import QWEN3_5_MOE_TEXT
from weightferry.mapping import qwen4_names
from weightferry.mapping.rules import Rule
from weightferry.mapping.settings import Carry, Derived, Fixed, Switch, Table

_NAMES = qwen4_names.of_indexer(LAYER + "self_attn.indexer.") | qwen4_names.of_streams(
    LAYER + "attn_hyper_connection.",
    LAYER + "mlp_hyper_connection.",
    "model.hyper_connection_mixer.",
)

QWEN4_EXP_TEXT = replace(
    QWEN3_5_MOE_TEXT,
    model_type="qwen4_exp_text",
    causal_class="Qwen4ExpForCausalLM",
    bare_class="Qwen4ExpTextModel",
    defaults={**QWEN3_5_MOE_TEXT.defaults, "num_experts_per_tok": 10, "hc_lowrank": 320},
    settings=[
        *QWEN3_5_MOE_TEXT.settings,
        Fixed(pre_norms=False),
        Carry("hc_count", "hc_mult"),
        *map(Carry, ("hc_lowrank", "norm_topk_prob", "output_gate_type", "indexer_budget")),
        Table(
            *map(Carry, ("indexer_compress_ratio", "indexer_n_heads", "indexer_head_dim")),
            Switch("indexer_kv_heads", 1),
            Derived(writer=lambda a: {"indexer_kv_heads": 1}),
            when="indexer_budget",
        ),
        Switch("ple_layer_ids", []),  # its n-gram embeddings
    ],
    rules=[*QWEN3_5_MOE_TEXT.rules, *(Rule(name, role) for name, role in _NAMES.items())],
    admits=lambda a: bool(a.hc_lowrank) and QWEN3_5_MOE_TEXT.admits(a),
)

FAMILIES = [QWEN4_EXP_TEXT]
