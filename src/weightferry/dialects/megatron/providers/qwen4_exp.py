"""Qwen4-Exp, with and without its tower. Its pattern has one letter for each whole layer."""

from dataclasses import replace

from weightferry.dialects.common import qwen4_names
from weightferry.dialects.common.tower_settings import QWEN3_5_IDS, VISION
from weightferry.dialects.megatron import padding
from weightferry.dialects.megatron.bridge import deepstack_tower
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.settings import pattern
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model
from weightferry.model.rope import Llama3Scaling, YarnScaling

_PACKAGE = "megatron.bridge.models.qwen.modeling_qwen4_exp"
_MROPE = "qwen4_mrope"
_LAYER = "decoder.layers.{layer}."
_NAMES = {
    **qwen4_names.of_indexer(_LAYER + "self_attention.indexer."),
    **qwen4_names.of_ngrams(_LAYER + "per_layer_embedding."),
    **qwen4_names.of_streams(
        attention=_LAYER + "self_attention_hyper_connection.",
        mlp=_LAYER + "mlp_hyper_connection.",
        final="decoder.final_norm.",
    ),
}
_NGRAMS = Table(
    qwen4_names.NGRAM_WIDTH,
    Carry("ple_conv_kernel_size"),
    Carry("ple_ngram_size", "ngram_size"),
    Carry("ple_heads_per_ngram", "heads_per_ngram"),
    Carry("ple_ngram_vocab_size_base", "ngram_vocab_size_base"),
    Carry("ple_ngram_vocab_divisible_by", "make_ngram_vocab_size_divisible_by"),
    Carry("ple_seed", "ngram_seed"),
    Carry("ple_eos_token_id", "ngram_eos_token_id"),
    when="ngram_layers",
)
_NESTING = Nesting(
    f"{_PACKAGE}.Qwen4ExpModelBuilder",
    f"{_PACKAGE}.model_config.Qwen4ExpTransformerConfig",
    ["hf_model_text_only", VISION, *QWEN3_5_IDS, "bos_token_id", "eos_token_id"],
)


def _more_config(model: Model) -> Values:
    values: Values = {VARIANT: "gdn"}
    if model.architecture.ngram_layers:
        values["ple_unigram_vocab_size"] = padding.true_size(model)
    return values | {"hf_model_text_only": not model.architecture.has_tower}


def _check_norms(cfg: TypedConfig, features: Features) -> Values:
    """The norms of its streams are centred on zero, whatever this setting says."""
    if not features["zero_centered_norms"]:
        cfg.object_to("layernorm_zero_centered_gamma", False)
    return {}


_TEXT = Provider(
    classes=[f"{_PACKAGE}.model_config.Qwen4ExpModelConfig"],
    chosen_for=lambda a: a.hc_lowrank is not None,
    family=lambda a: "qwen4_exp_text",
    # Bridge works the pattern out by itself, and builds no prediction layer.
    own_keys=[pattern.KEY, "is_hybrid_model", "transformer_layer_spec", "mtp_num_layers"],
    settings=[
        Fixed(pre_norms=False),
        Derived(_check_norms),
        Carry("mhc_num_residual_streams", "hc_mult"),
        Carry("mhc_gated_residual_rank", "hc_lowrank"),
        Carry("linear_attention_output_gate_activation", "output_gate_type"),
        Carry("qsa_indexer_budget", "indexer_budget"),
        Table(
            Carry("qsa_indexer_compress_ratio", "indexer_compress_ratio"),
            Carry("qsa_indexer_n_heads", "indexer_n_heads"),
            Carry("qsa_indexer_head_dim", "indexer_head_dim"),
            when="indexer_budget",
        ),
        Switch("mhc_variant", "gated_residual"),
        qwen4_names.NGRAM_LAYERS,
        _NGRAMS,
    ],
    nesting=_NESTING,
    more_config=_more_config,
    hf_config=lambda cfg, a: {"split_ngram_parts": 128} if a.ngram_layers else {},  # as released
    lacks_scalings=(Llama3Scaling, YarnScaling),
    lacks_parallelism=["pp"],
    rules=[
        ShardedRule(name, role, tp=ROWS if role == "ngram_table" else COPIED)
        for name, role in _NAMES.items()
    ],
)

_WITH_TOWER = deepstack_tower.with_tower(
    replace(
        _TEXT,
        classes=[f"{_PACKAGE}.vl_model.Qwen4ExpVLModelConfig"],
        chosen_for=lambda a: _TEXT.chosen_for(a) and a.deepstack_vision is not None,
        nesting=_NESTING._replace(builder=f"{_PACKAGE}.vl_model.Qwen4ExpVLModelBuilder"),
    ),
    "qwen4_exp",
    "Qwen4ExpVisionConfig",
)


def _read_sections(cfg: TypedConfig, features: Features) -> Values:
    cfg.raw(_MROPE)  # the class turns it on by itself
    return {"mrope_section": cfg.raw("mrope_section")}


_MULTIMODAL_ROPE = Derived(
    _read_sections, lambda a: {"position_embedding_type": "rope", _MROPE: True}
)


def _tower_config(model: Model) -> Values:
    """This class has the tower's config as plain values."""
    values = _WITH_TOWER.more_config(model)
    tower = {key: value for key, value in values[VISION].items() if key != "_target_"}
    return values | {VISION: tower}


PROVIDERS = [
    replace(_TEXT, settings=[*_TEXT.settings, Switch(_MROPE, False)]),
    replace(
        _WITH_TOWER,
        settings=[*_WITH_TOWER.settings, _MULTIMODAL_ROPE],
        more_config=_tower_config,
        lacks_scalings=_TEXT.lacks_scalings,
    ),
]
