"""The language model of Qwen4-Exp. Its pattern has one letter for each whole layer."""

from weightferry.dialects.megatron import pattern
from weightferry.dialects.megatron.blocks import delta_net
from weightferry.dialects.megatron.provider import Nesting, Provider
from weightferry.dialects.megatron.sharding import COPIED, ShardedRule
from weightferry.mapping import qwen4_names
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig

_PACKAGE = "megatron.bridge.models.qwen.modeling_qwen4_exp"
_LAYER = "decoder.layers.{layer}."
_NAMES = qwen4_names.of_indexer(_LAYER + "self_attention.indexer.") | qwen4_names.of_streams(
    _LAYER + "self_attention_hyper_connection.",
    _LAYER + "mlp_hyper_connection.",
    "decoder.final_norm.",
)


def _check_norms(cfg: TypedConfig, features: Features) -> Values:
    """The norms of its streams are centred on zero, whatever this setting says."""
    if not features["zero_centered_norms"]:
        cfg.object_to("layernorm_zero_centered_gamma", False)
    return {}


QWEN4_EXP = Provider(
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
        Switch("qwen4_mrope", False),
        Switch("ple_layer_ids", []),
    ],
    nesting=Nesting(
        f"{_PACKAGE}.Qwen4ExpModelBuilder",
        f"{_PACKAGE}.model_config.Qwen4ExpTransformerConfig",
        ["hf_model_text_only"],
    ),
    more_config=lambda model: {delta_net.VARIANT: "gdn", "hf_model_text_only": True},
    lacks_parallelism=["pp"],
    rules=[ShardedRule(name, role, tp=COPIED) for name, role in _NAMES.items()],
)

PROVIDERS = [QWEN4_EXP]
