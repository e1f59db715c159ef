"""Reads a state dict of NeMo 1, whose settings are megatron-core's under other names."""

import re
from dataclasses import dataclass, replace
from typing import Any

from weightferry.containers.documents import Document
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import tensors
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import arguments, model_config
from weightferry.dialects.nemo.dialect import Nemo
from weightferry.findings import Findings
from weightferry.mapping.settings import Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model
from weightferry.model.features import Size
from weightferry.model.run import Run
from weightferry.state_dict import StateDict

CONFIG = "model_config.yaml"

# NeMo 1's name, and megatron-core's.
_RENAMED = {
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "encoder_seq_length": "seq_length",
    "override_vocab_size": "vocab_size",
}
_ACTIVATIONS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "reglu": ("relu", True),
    "gelu": ("gelu", False),
    "squared-relu": ("squared_relu", False),
}


def _read_own(cfg: TypedConfig, features: Features) -> Values:
    values = {"max_position_embeddings": cfg.get("max_position_embeddings", Size)}
    if cfg.get("apply_embedding_scaling", bool):
        values["embedding_scale"] = features["hidden_size"] ** 0.5
    return {name: value for name, value in values.items() if value}


_TABLE = Table(
    model_config.NEMO_TABLE,
    Derived(_read_own),
    Switch("name", "", "te_gpt", "megatron_gpt", "megatron_gpt_full_te_layer_autocast"),
    Switch("transformer_block_type", "pre_ln"),
    Switch("attention_type", "multihead"),
    Switch("headscale", False),
    Switch("normalize_attention_scores", True),
    Switch("multi_query_attention", False),
    Switch("mcore_customization_config"),
)


@dataclass(frozen=True, kw_only=True)
class Nemo1(Nemo):
    """It is only read. What it would write is NeMo 2."""

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        cfg = _config(state, options, findings)
        a, layout = _TABLE.architecture(cfg, vocab_size=1), arguments.layout(cfg)
        # `megatron_legacy` has the order of Megatron's first checkpoints.
        version = 0 if cfg.get("megatron_legacy", bool) else 3
        run = Run(
            parallelism=layout.sizes(experts=a.num_experts > 0),
            padding=model_config.padding(cfg, layout.tp),
        )
        return replace(tensors.read(state, a, findings, checkpoint_version=version), run=run)

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        cfg = _config(state, options, findings)
        return Model(_TABLE.architecture(cfg, vocab_size=model_config.vocabulary_size(cfg)), {})


def layout_of(state: StateDict, options: ReadOptions) -> Layout:
    """For a format that must know which ranks there are."""
    return arguments.layout(_config(state, options, Findings()))


def _config(state: StateDict, options: ReadOptions, findings: Findings) -> TypedConfig:
    document, where = state.configs[CONFIG]
    return TypedConfig(_as_model_config(document), where, findings, options.corrections)


def _as_model_config(document: Document) -> Values:
    """We never write NeMo 1, so its spelling is translated and megatron-core's table reads it."""

    def resolved(value: Any) -> Any:
        link = re.fullmatch(r"\$\{(?:\.|model\.)(\w+)\}", value) if isinstance(value, str) else None
        return document.get(link[1], value) if link else value

    values = {_RENAMED.get(key, key): resolved(value) for key, value in document.items()}
    activation = str(values.pop("activation", None) or "gelu").lower().removeprefix("fast-")
    function, gated = _ACTIVATIONS.get(activation, (activation, False))
    if function == "gelu" and values.get("openai_gelu"):
        function = "openai_gelu"
    values |= {"activation_func": function, "gated_linear_unit": gated}
    values.setdefault("bias_activation_fusion", True)
    if str(values.get("normalization")).lower() == "layernorm1p":
        values |= {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True}
    factor = values.pop("scale_factor", None)
    if values.pop("scale_positional_embedding", None):
        values["scale_factor"] = factor or 8.0
    if values.get("num_moe_experts") == 1:  # its way to say none
        del values["num_moe_experts"]
    values.setdefault("layernorm_epsilon", 1e-5)
    return values
