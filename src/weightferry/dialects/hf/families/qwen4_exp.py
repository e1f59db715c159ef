"""Qwen4-Exp: Qwen3.5 with gated residual streams, an indexer and embeddings of n-grams."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightferry.dialects.common import qwen4_names
from weightferry.dialects.hf import ngram_tables
from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.families.qwen3_5 import FUSED_PREDICTION, QWEN3_5_MOE_TEXT
from weightferry.dialects.hf.families.vision_qwen3_5 import with_its_tower
from weightferry.mapping.rules import Rule
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model, Weight
from weightferry.tensors import Tensor

_NAMES = {
    **qwen4_names.of_indexer(LAYER + "self_attn.indexer."),
    **qwen4_names.of_ngrams(LAYER + "ple."),
    **qwen4_names.of_streams(
        attention=LAYER + "attn_hyper_connection.",
        mlp=LAYER + "mlp_hyper_connection.",
        final="model.hyper_connection_mixer.",
        next="mtp.hyper_connection_mixer.",
    ),
    "mtp.fc_embedding.*": "next_embedding_projection",
    "mtp.fc_hidden.*": "next_hidden_projection",
}


def _read_end_token(cfg: TypedConfig, features: Features) -> Values:
    ids = cfg.get("eos_token_id", int | list[int])
    return {"ngram_eos_token_id": next(iter(ids), None) if isinstance(ids, list) else ids}


def _write_tensors(
    rules: Sequence[Rule], weights: Mapping[Weight, Tensor], model: Model
) -> dict[str, Tensor]:
    """The releases fuse the experts of the prediction layer."""
    fused = replace(model, hf_config={FUSED_PREDICTION: not model.is_quantised} | model.hf_config)
    return ngram_tables.cut(QWEN3_5_MOE_TEXT.write_tensors(rules, weights, fused), model.hf_config)


_NGRAMS = Table(
    qwen4_names.NGRAM_WIDTH,
    *map(Carry, ("ple_conv_kernel_size", "ngram_size", "heads_per_ngram")),
    *map(Carry, ("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by")),
    Carry("seed", "ngram_seed"),
    Derived(_read_end_token, lambda a: {"eos_token_id": a.ngram_eos_token_id}),
    when="ngram_layers",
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
        qwen4_names.NGRAM_LAYERS,
        _NGRAMS,
    ],
    rules=[*QWEN3_5_MOE_TEXT.rules, *(Rule(name, role) for name, role in _NAMES.items())],
    seen_in_names=lambda n: QWEN3_5_MOE_TEXT.seen_in_names(n) | ngram_tables.seen_in_names(n),
    joined=ngram_tables.joined,
    write_tensors=_write_tensors,
    admits=lambda a: bool(a.hc_lowrank) and QWEN3_5_MOE_TEXT.admits(a),
)

FAMILIES = [QWEN4_EXP_TEXT, with_its_tower(QWEN4_EXP_TEXT)]
