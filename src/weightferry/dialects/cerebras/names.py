"""The stored weights, to the neutral ones and back.

Every Cerebras model rotates neighbouring rows, so that is a way of storing queries and keys here,
and no feature that another format should inherit.
"""

import numpy as np
from msgspec.structs import replace

from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Rule, read_weights, under, write_weights
from weightferry.model import Architecture, Model, Weight
from weightferry.model.edits import with_architecture
from weightferry.tensors import Tensor
from weightferry.tensors.arithmetic import Computed, Floats
from weightferry.tensors.dtypes import FLOATS

_WRAPPER = "model."  # a trainer saves the state of a module that holds the model
_LAYER = "transformer_decoder.layers.{layer}."
_EMBEDDING, _HEAD = "embedding_layer.word_embeddings.", "lm_head."
_FINAL_NORM, _FINAL_NORM_AGAIN = "transformer_decoder.norm.", "ln_f."
_POSITIONS = Rule("embedding_layer.position_embeddings.embed.*", "positions")
_POSITIONS_TO_2_0 = Rule("embedding_layer.position_embeddings.*", "positions")
_MASK = "_mask"


def _mlp(prefix: str, role: str = "", ending: str = "*", expert_axis: int = 0) -> list[Rule]:
    names = {"gate": "0.linear_layer_for_glu", "up": "0.linear_layer", "down": "1.linear_layer"}
    return [
        Rule(f"{_LAYER}ffn.{prefix}{name}.{ending}", role + part, expert_axis=expert_axis)
        for part, name in names.items()
    ]


_RULES = [
    Rule(_EMBEDDING + "*", "embedding"),
    *under(
        _LAYER,
        Rule("norm1.*", "attention_norm"),
        Rule("self_attn.proj_q_dense_layer.*", "q"),
        Rule("self_attn.proj_k_dense_layer.*", "k"),
        Rule("self_attn.proj_v_dense_layer.*", "v"),
        Rule("self_attn.proj_output_dense_layer.*", "attention_out"),
        Rule("norm1_post.*", "attention_out_norm"),
        Rule("norm3.*", "mlp_norm"),
        Rule("norm3_post.*", "mlp_out_norm"),
        Rule("ffn.gate.*", "router"),
    ),
    *_mlp("ffn."),
    # By `moe_implementation`: optimized, experimental and functional.
    *_mlp("experts.fused_ffns.", "expert_", "expert_weights", expert_axis=1),
    *_mlp("experts.experts.{expert}.", "expert_"),
    *_mlp("experts.experts.{expert}.ffn.", "expert_"),
    Rule(_FINAL_NORM + "*", "final_norm"),
    Rule(_FINAL_NORM_AGAIN + "*", "final_norm"),
    Rule(_HEAD + "*", "head"),
]


def write(model: Model, release: Release) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the second names that strict loading wants for some of them."""
    positions = _POSITIONS if release >= (2, 1) else _POSITIONS_TO_2_0
    tensors = write_weights([*_RULES, positions], _interleaved(model, True), model.architecture)
    links = {
        name.replace(_FINAL_NORM, _FINAL_NORM_AGAIN): name
        for name in tensors
        if name.startswith(_FINAL_NORM)
    }
    if model.architecture.tie_word_embeddings:
        links[_HEAD + "weight"] = _EMBEDDING + "weight"
    return tensors, links


def read(
    stored: dict[str, Tensor],
    architecture: Architecture,
    where: object,
    findings: Findings,
    *,
    pruned_are_nan: bool,
) -> dict[Weight, Tensor]:
    if metrics := [name for name in stored if name.partition(".")[0].endswith("_metric")]:
        findings.skip(f"the state of metrics: {some(metrics, 1)}")
    stored_names = {name.removeprefix(_WRAPPER): name for name in stored if name not in metrics}
    if len(stored_names) + len(metrics) < len(stored):
        raise DamagedError(where, f"it has a weight both with and without the prefix `{_WRAPPER}`")
    tensors = {name: stored[full] for name, full in stored_names.items()}
    _apply_sparsity(tensors, where, findings, pruned_are_nan=pruned_are_nan)

    inventory = Inventory(where, tensors, findings, stored_names)
    rules = [*_RULES, _POSITIONS, _POSITIONS_TO_2_0]
    if architecture.tie_word_embeddings:  # old releases keep either name of a tied pair
        rules.append(Rule(_HEAD + "*", "embedding"))
    weights = read_weights(rules, inventory, architecture)
    for part in ("weight", "bias"):
        if norm := weights.get(Weight("final_norm", part)):
            inventory.take_copy(_FINAL_NORM_AGAIN + part, norm, "it has one final norm")
    if architecture.tie_word_embeddings:
        inventory.take_tied_head(_HEAD + "weight", weights[Weight("embedding")])
    inventory.close()
    return _interleaved(Model(replace(architecture, rope_interleaved=True), weights), False)


def _interleaved(model: Model, wanted: bool) -> dict[Weight, Tensor]:
    return with_architecture(
        model, replace(model.architecture, rope_interleaved=wanted), Findings()
    ).weights


def _apply_sparsity(
    tensors: dict[str, Tensor], where: object, findings: Findings, *, pruned_are_nan: bool
) -> None:
    """A sparse run computes with zeros where it has pruned, whatever is stored there."""
    masked = [name for name in tensors if name + _MASK in tensors]
    for name in masked:
        weight, mask = tensors[name], tensors.pop(name + _MASK)
        if mask.shape != weight.shape:
            raise DamagedError(where, f"{name}{_MASK} does not have the shape of its weight")
        tensors[name] = Computed(_where_kept, [weight, mask], weight.dtype)
    if masked:
        findings.leave_behind(f"the sparsity masks of {len(masked):,} weights")
    if pruned_are_nan:
        floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in FLOATS}
        tensors |= {name: Computed(_where_number, [t], t.dtype) for name, t in floats.items()}
    if masked or pruned_are_nan:
        findings.warn(
            "Pruned weights are written as zeros, without their masks. If you train the output, "
            "they will not stay zero."
        )


def _where_kept(values: Floats, mask: Floats) -> Floats:
    return np.where(mask, values, 0)


def _where_number(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)
