"""The order in which Megatron's models register their parameters, and how ranks divide each.

torch_dist records neither. The tests hold these lists against the real models.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from weightferry.dialects.megatron.names import PREDICTION, Name
from weightferry.state_dict import StateDict


def _parameters(prefix: str, modules: str) -> list[str]:
    """Transformer Engine fuses a norm into the layer after it. A name with `=` has no parts."""
    parts = "layer_norm_weight", "layer_norm_bias", "weight", "bias"
    return [
        prefix + name
        for module in modules.split()
        for name in ([module[1:]] if module[0] == "=" else [f"{module}.{part}" for part in parts])
    ]


_BEFORE_LAYERS = _parameters("embedding.", "word_embeddings position_embeddings")
_AFTER_LAYERS = _parameters("decoder.", "final_layernorm final_norm")
_AFTER_PREDICTION = _parameters("", "output_layer")
_IN_LAYER = [
    *_parameters("", "enorm hnorm eh_proj input_layernorm"),
    *_parameters(
        "self_attention.",
        """=core_attention.softmax_offset linear_proj linear_qkv linear_q_proj linear_q_down_proj
        linear_q_up_proj linear_kv_down_proj linear_kv_up_proj q_layernorm k_layernorm kv_layernorm
        =dt_bias =A_log in_proj conv1d out_norm out_proj""",
    ),
    *_parameters("mixer.", "=dt_bias =A_log =D in_proj conv1d norm out_proj"),
    *_parameters("", "pre_mlp_layernorm"),
    *_parameters("mlp.", "router fc1_latent_proj fc2_latent_proj linear_fc1 linear_fc2 =experts"),
    *_parameters("mlp.shared_experts.", "=gate_weight linear_fc1 linear_fc2"),
    *_parameters("", "final_layernorm"),
]
_IN_EXPERT = _parameters("", "linear_fc1 linear_fc2")

_FUSED_NORM = re.compile(r"(?:self_attention|mixer|mlp)\.\w+\.layer_norm_\w+$")
_SECTION = re.compile(r"(.*\.(?:weight|bias))\.(\w+)")
_SECTIONS = "query key value z x B C dt beta alpha".split()  # noqa: SIM905


class Layers(NamedTuple):
    """The choices of a run that change the order, although the keys stay the same."""

    engine: bool  # Transformer Engine's layers, and not Megatron's own
    grouped_experts: bool


EVERY_CHOICE = [Layers(*choice) for choice in product((True, False), repeat=2)]

Position = tuple[int, ...]


class Registered(NamedTuple):
    """Each parameter is a list of names, since torch_dist stores some in several sections."""

    known: list[list[str]]
    unknown: list[str]


def registered(weights: StateDict, layers: Layers) -> Registered:
    by_position: dict[Position, list[tuple[int, str]]] = defaultdict(list)
    unknown = []
    for text in weights.tensors:
        section = _SECTION.fullmatch(text)
        whole, index = text, 0
        if section and section[2] in _SECTIONS:
            whole, index = section[1], _SECTIONS.index(section[2])
        name = Name.parse(whole)
        if layers.engine and (fused := _FUSED_NORM.search(weights.stored_names[text])):
            name = name._replace(rest=fused[0])
        if position := next(_positions(name, layers), None):
            by_position[position].append((index, text))
        else:
            unknown.append(text)
    known = [[text for _, text in sorted(by_position[at])] for at in sorted(by_position)]
    return Registered(known, unknown)


def _positions(name: Name, layers: Layers) -> Iterator[Position]:
    """At most one."""
    rest = name.rest
    if name.layer is None:
        for part, names in ((0, _BEFORE_LAYERS), (2, _AFTER_LAYERS), (4, _AFTER_PREDICTION)):
            if rest in names:
                yield part, names.index(rest)
        return
    layer = (3 if PREDICTION in name.stack else 1, name.layer)
    if not name.in_experts:
        if rest in _IN_LAYER:
            yield *layer, _IN_LAYER.index(rest)
    elif rest in _IN_EXPERT:
        module = int(rest.startswith("linear_fc2")) if layers.grouped_experts else 0
        yield (
            *layer,
            _IN_LAYER.index("mlp.experts"),
            module,
            name.expert or 0,
            _IN_EXPERT.index(rest),
        )
