"""The assembled tensors: megatron-core's local names, one tensor for each layer and expert."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from weightferry.model.rules import Fuse, Rule, key_value_heads, under

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"


def _mlp(prefix: str, role: str) -> list[Rule]:
    return [
        Rule(f"{prefix}linear_fc1.*", role + "gate", role + "up", via=[Fuse()]),
        Rule(f"{prefix}linear_fc2.*", role + "down"),
    ]


RULES = [
    Rule(EMBEDDING, "embedding"),
    Rule("embedding.position_embeddings.*", "positions"),
    *under(
        "decoder.layers.{layer}.",
        Rule("input_layernorm.*", "attention_norm"),
        Rule("self_attention.linear_qkv.*", "q", "k", "v", via=[Fuse(key_value_heads)]),
        # Some forks of the legacy model keep the query apart.
        Rule("self_attention.linear_q.*", "q"),
        Rule("self_attention.linear_kv.*", "k", "v", via=[Fuse(key_value_heads)]),
        Rule("self_attention.q_layernorm.*", "q_norm"),
        Rule("self_attention.k_layernorm.*", "k_norm"),
        Rule("self_attention.linear_proj.*", "attention_out"),
        Rule("pre_mlp_layernorm.*", "mlp_norm"),
        *_mlp("mlp.", ""),
        Rule("mlp.router.*", "router"),
        *_mlp("mlp.experts.{expert}.", "expert_"),
        *_mlp("mlp.shared_experts.", "shared_"),
        Rule("mlp.shared_experts.gate_weight", "shared_router"),
    ),
    Rule("decoder.final_layernorm.*", "final_norm"),
    Rule(HEAD, "head"),
]

_TEMPLATES = {
    re.sub(r"{\w+}", "0", rule.name).replace("*", part)
    for rule in RULES
    for part in ("weight", "bias")
}


def is_known(name: str) -> bool:
    return re.sub(r"\.\d+\.", ".0.", name) in _TEMPLATES


_NUMBERED = re.compile(r"(.*?decoder\.layers\.)(?:(\d+)\.)?(?:(mlp\.experts\.)(?:(\d+)\.)?)?(.+)")


class Name(NamedTuple):
    """An assembled name in its parts. Outside the layers, only `rest` is not empty."""

    stack: str  # up to and including "decoder.layers."
    layer: int | None
    in_experts: bool
    expert: int | None
    rest: str

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not (match := _NUMBERED.fullmatch(text)):
            return cls("", None, False, None, text)
        stack, layer, experts, expert, rest = match.groups()
        return cls(stack, layer and int(layer), bool(experts), expert and int(expert), rest)  # type: ignore[arg-type]

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"{self.layer}."
        expert = "" if self.expert is None else f"{self.expert}."
        return f"{self.stack}{layer}{'mlp.experts.' * self.in_experts}{expert}{self.rest}"


def respell(name: str, spellings: Iterable[tuple[str, str]]) -> str:
    for old, new in spellings:
        name = name.replace(old, new)
    return name


def reverse(spellings: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(new, old) for old, new in spellings]


# Transformer Engine fuses a norm into the linear layer after it.
_FUSED_NORMS = (
    ("input_layernorm.", "self_attention.linear_qkv."),
    ("pre_mlp_layernorm.", "mlp.linear_fc1."),
)
_TO_LOCAL = [(f".{linear}layer_norm_", f".{norm}") for norm, linear in _FUSED_NORMS]


def from_engine(name: str) -> str:
    return respell(name, _TO_LOCAL) if "layer_norm_" in name else name


def to_engine(name: str, all_names: Collection[str]) -> str:
    """Transformer Engine's name. A norm with no such linear layer after it keeps its own."""
    for norm, linear in _FUSED_NORMS:
        layer, found, part = name.partition(norm)
        if found and f"{layer}{linear}weight" in all_names:
            return f"{layer}{linear}layer_norm_{part}"
    return name


_LINEAR = re.compile(r"(.*\.linear_\w+)\.weight")
_FREE_NORM = re.compile(r"(.*norm)\.weight")


def modules_with_extra_state(name: str, *, engine: bool) -> list[str]:
    """The modules whose `_extra_state` a strict load asks for along with this tensor."""
    match = _LINEAR.fullmatch(name) or (_FREE_NORM.fullmatch(name) if engine else None)
    if not match:
        return []
    if engine and match[1].endswith(".linear_proj"):
        return [match[1], match[1].replace("linear_proj", "core_attention")]
    return [match[1]]


def non_weight_group(key: str) -> str | None:
    """By prefix only: the keys of optimizer state end in the names of weights."""
    if "._extra_state" in key:
        return "_extra_state (FP8 scaling history)"
    if key.startswith(("optimizer", "chained_", "opt_param_scheduler")):
        return "optimizer state"
    if key.startswith(("rng_state", "rerun_state_machine")):
        return "random-number and rerun state"
    if key.endswith((".inv_freq", ".local_tokens_per_expert")):
        return "buffers that are not weights"
    return None
