"""Reads NeMo 1: a `.nemo` archive, or the folder that it unpacks to."""

import re
from typing import Any

from msgspec.structs import replace

from weightferry.containers.documents import Document, read_yaml
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, some
from weightferry.formats import side_files
from weightferry.formats.interface import ReadOptions, Source
from weightferry.formats.megatron import arguments, global_keys, legacy, model_config, rank_reader
from weightferry.formats.megatron.assembled import Assembled
from weightferry.formats.megatron.names import HEAD
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings, Model
from weightferry.model.architecture import Size
from weightferry.model.settings import Derived, Features, Switch, Table, Values
from weightferry.model.stated import Stated
from weightferry.storage import Location
from weightferry.tensors import Tensor, concat

CONFIG = "model_config.yaml"

_WEIGHTS = "model_weights.ckpt"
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
_TOKENIZER_FILES = {
    "model": "tokenizer.model",
    "vocab_file": "vocab.json",
    "merge_file": "merges.txt",
}


def _read_own(stated: Stated, features: Features) -> Values:
    values = {"max_position_embeddings": stated.get("max_position_embeddings", Size)}
    if stated.get("apply_embedding_scaling", bool):
        values["embedding_scale"] = features["hidden_size"] ** 0.5
    return {name: value for name, value in values.items() if value}


_TABLE = Table(
    model_config.TABLE,
    Derived(_read_own),
    Switch("name", "", "te_gpt", "megatron_gpt", "megatron_gpt_full_te_layer_autocast"),
    Switch("transformer_block_type", "pre_ln"),
    Switch("attention_type", "multihead"),
    Switch("headscale", False),
    Switch("normalize_attention_scores", True),
    Switch("multi_query_attention", False),
    Switch("mcore_customization_config"),
)


def read(root: Location, options: ReadOptions, findings: Findings) -> Source:
    document = read_yaml(root / CONFIG)
    stated = Stated(_as_model_config(document), root / CONFIG, findings, options.corrections)
    architecture, layout = _TABLE.architecture(stated, vocab_size=1), arguments.layout(stated)
    if (root / "model_weights").is_dir():
        assembled = global_keys.read(root / "model_weights", findings, _strip)
    else:
        # `megatron_legacy` has the order of Megatron's first checkpoints.
        version = 0 if stated.get("megatron_legacy", bool) else 3
        assembled = _read_ranks(root, layout, architecture, version, findings)
    architecture = replace(architecture, vocab_size=assembled.vocabulary_rows())
    return Source(
        model=Model(
            architecture,
            assembled.weights(architecture, findings),
            _tokenizer(root, document, findings),
        ),
        format="nemo",
        folder=root,
        container="NeMo 1",
        parallelism=layout.sizes(experts=architecture.num_experts > 0),
        padding=model_config.padding(stated, layout.tp),
    )


def read_config(file: Location, options: ReadOptions, findings: Findings) -> Model:
    stated = Stated(_as_model_config(read_yaml(file)), file, findings, options.corrections)
    return Model(_TABLE.architecture(stated, vocab_size=model_config.vocabulary_size(stated)), {})


def _as_model_config(document: Document) -> Values:
    """We never write NeMo 1, so its spelling is translated and megatron-core's table reads it."""

    def resolved(value: Any) -> Any:
        link = re.fullmatch(r"\$\{(?:\.|model\.)(\w+)\}", value) if isinstance(value, str) else None
        return document.get(link[1], value) if link else value

    values = {_RENAMED.get(key, key): resolved(value) for key, value in document.items()}
    activation = str(values.get("activation") or "gelu").lower().removeprefix("fast-")
    function, gated = _ACTIVATIONS.get(activation, (activation, False))
    if function == "gelu" and values.get("openai_gelu"):
        function = "openai_gelu"
    values |= {"activation_func": function, "gated_linear_unit": gated}
    values.setdefault("bias_activation_fusion", True)
    if str(values.get("normalization")).lower() == "layernorm1p":
        values |= {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True}
    factor = values.pop("scale_factor", None)
    if values.get("scale_positional_embedding"):
        values["scale_factor"] = factor or 8.0
    if values.get("num_moe_experts") == 1:  # its way to say none
        del values["num_moe_experts"]
    values.setdefault("layernorm_epsilon", 1e-5)
    return values


def _strip(key: str) -> str:
    return key.removeprefix("model.").removeprefix("module.")


def _rename(key: str) -> str:
    key = _strip(key)
    if key == "word_embeddings.weight":  # the last stage's copy of a tied embedding
        return HEAD
    return (
        legacy.to_assembled(key)
        if key.startswith("language_model.")
        else rank_reader.from_core(key)
    )


def _read_ranks(
    root: Location, layout: Layout, a: Architecture, version: int, findings: Findings
) -> Assembled:
    files = {
        (tp, stage, 0): (
            root / _rank_folder(layout, tp, stage) if layout.tp * layout.pp > 1 else root
        )
        / _WEIGHTS
        for stage in range(layout.pp)
        for tp in range(layout.tp)
    }
    if absent := [file for file in files.values() if not file.is_file()]:
        raise DamagedError(root, f"these weights are missing: {some(absent, 3)}")
    ranks = {}
    for place, file in files.items():
        archive = TorchFile.open(file)
        content = archive.content if isinstance(archive.content, dict) else {}
        states = [content[f"model{i}"] for i in range(layout.vp) if f"model{i}" in content]
        ranks[place] = [
            _with_halves_joined(
                rank_reader.read_chunk(archive, state, _rename, a, findings, version)
            )
            for state in states or [content.get("state_dict", archive.content)]
        ]
    return rank_reader.join_ranks(
        ranks, root, Layout(layout.tp, layout.pp, etp=layout.tp), a, findings
    )


def _rank_folder(layout: Layout, tp: int, stage: int) -> str:
    return f"tp_rank_{tp:02d}_pp_rank_{stage:03d}" if layout.pp > 1 else f"mp_rank_{tp:02d}"


def _with_halves_joined(chunk: rank_reader.Chunk) -> rank_reader.Chunk:
    """Without `fast-`, a gated MLP has its up rows in a second module."""
    for name in [name for name in chunk if "dense_h_to_4h_2" in name.rest]:
        first = name._replace(rest=name.rest.replace("dense_h_to_4h_2", "linear_fc1"))
        gate, up = chunk.get(first), chunk[name].tensor
        if gate and (gate.tensor.shape, gate.tensor.dtype) == (up.shape, up.dtype) and up.shape:
            chunk[first] = gate._replace(tensor=concat([gate.tensor, chunk.pop(name).tensor]))
    return chunk


def _tokenizer(root: Location, document: Document, findings: Findings) -> dict[str, Tensor]:
    tokenizer, files = document.get("tokenizer"), dict[str, Tensor]()
    for key, name in _TOKENIZER_FILES.items():
        cited = tokenizer.get(key) if isinstance(tokenizer, dict) else None
        if isinstance(cited, str) and cited.startswith("nemo:"):
            file = root.inside(cited.removeprefix("nemo:"), root / CONFIG)
            files |= side_files.take(file, name, root, findings)
    return files
