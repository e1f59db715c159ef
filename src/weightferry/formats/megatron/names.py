"""The assembled tensors: megatron-core's local names, one tensor for each layer and expert."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from weightferry.model import Architecture, Model
from weightferry.model.rules import Fuse, Rule, key_value_heads, under, write_weights
from weightferry.tensors import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
DECODER = "decoder.layers."
PREDICTION = "mtp.layers."  # in `RULES`, these are numbered on from the decoder's last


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
        Rule("self_attention.linear_q_proj.*", "q"),
        Rule("self_attention.linear_q_down_proj.*", "q_down"),
        Rule("self_attention.q_layernorm.*", "q_latent_norm"),
        Rule("self_attention.linear_q_up_proj.*", "q_up"),
        Rule("self_attention.linear_kv_down_proj.*", "kv_down"),
        Rule("self_attention.kv_layernorm.*", "kv_latent_norm"),
        Rule("self_attention.linear_kv_up_proj.*", "kv_up"),
        # Some forks of the legacy model keep the query apart from these two.
        Rule("self_attention.linear_kv.*", "k", "v", via=[Fuse(key_value_heads)]),
        Rule("self_attention.q_layernorm.*", "q_norm"),
        Rule("self_attention.k_layernorm.*", "k_norm"),
        Rule("self_attention.linear_proj.*", "attention_out"),
        Rule("pre_mlp_layernorm.*", "mlp_norm"),
        *_mlp("mlp.", ""),
        Rule("mlp.router.*", "router"),
        Rule("mlp.router.expert_bias", "router_bias"),
        *_mlp("mlp.experts.{expert}.", "expert_"),
        *_mlp("mlp.shared_experts.", "shared_"),
        Rule("mlp.shared_experts.gate_weight", "shared_router"),
        Rule("enorm.*", "next_embedding_norm"),
        Rule("hnorm.*", "next_hidden_norm"),
        Rule("eh_proj.*", "next_projection"),
        Rule("final_layernorm.*", "next_final_norm"),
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
    return re.sub(r"\.\d+\.", ".0.", name.replace(PREDICTION, DECODER)) in _TEMPLATES


_NUMBERED = re.compile(
    r"(.*?(?:decoder|mtp)\.layers\.)(?:(\d+)\.)?(?:(mlp\.experts\.)(?:(\d+)\.)?)?(.+)"
)


class Name(NamedTuple):
    """An assembled name in its parts. Outside the layers, only `rest` is not empty."""

    stack: str  # up to and including "layers."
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


def assembled_tensors(model: Model, rules: Sequence[Rule] | None = None) -> dict[str, Tensor]:
    a, tensors = model.architecture, {}
    for text, tensor in write_weights(rules or RULES, model.weights, a).items():
        name = Name.parse(text)
        if name.stack == DECODER and name.layer is not None and name.layer in a.prediction_layers:
            text = str(name._replace(stack=PREDICTION, layer=name.layer - a.num_hidden_layers))
        tensors[text] = tensor
    return tensors


def as_in_rules(text: str, a: Architecture) -> str:
    if text.startswith(PREDICTION) and (name := Name.parse(text)).layer is not None:
        return str(name._replace(stack=DECODER, layer=name.layer + a.num_hidden_layers))
    return text


_WRAPPED = re.compile(r"(mtp\.layers\.\d+\.)(?=self_attention|mlp|input_layer|pre_mlp)")


def in_wrapper(text: str, wrapper: str) -> str:
    """A prediction layer holds an ordinary layer under one more name."""
    return _WRAPPED.sub(rf"\1{wrapper}.", text) if PREDICTION in text else text


def respell(name: str, spellings: Iterable[tuple[str, str]]) -> str:
    for old, new in spellings:
        name = name.replace(old, new)
    return name


def reverse(spellings: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(new, old) for old, new in spellings]


def non_weight_group(key: str) -> str | None:
    """By prefix only: the keys of optimizer state end in the names of weights."""
    if "._extra_state" in key:
        return "_extra_state (Transformer Engine's bookkeeping)"
    if key.startswith(("optimizer", "chained_", "opt_param_scheduler")):
        return "optimizer state"
    if key.startswith(("rng_state", "rerun_state_machine")):
        return "random-number and rerun state"
    if key.endswith((".inv_freq", ".local_tokens_per_expert")):
        return "buffers that are not weights"
    return None
