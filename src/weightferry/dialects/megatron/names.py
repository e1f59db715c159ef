"""The parts of Megatron's tensor names: which stack, layer and expert a tensor belongs to."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightferry.dialects.megatron.blocks import RULES
from weightferry.errors import DamagedError
from weightferry.model import Architecture
from weightferry.state_dict import StateDict

DECODER = "decoder.layers."
TEXT = "language_model."  # before the names of the language model, in a class with a tower
PREDICTION = "mtp.layers."  # in the rules, these are numbered on from the decoder's last


_TEMPLATES = {
    re.sub(r"{\w+}", "0", rule.name).replace("*", part)
    for rule in RULES
    for part in ("weight", "bias")
} | {"decoder.final_norm.weight", "decoder.final_norm.bias"}


def is_known(name: str) -> bool:
    return re.sub(r"\.\d+\.", ".0.", name.replace(PREDICTION, DECODER)) in _TEMPLATES


_NUMBERED = re.compile(
    r"(.*?(?:decoder|mtp(?:\.layers\.\d+\.mtp_model_layer)?)\.layers\."
    r"|.*?\.deepstack_merger_list\.)(?:(\d+)\.)?"
    r"(?:(inner_layer\.)?(mlp\.experts\.)(?:(\d+)\.)?)?(.+)"
)


class Name(NamedTuple):
    """A name in its parts. Outside the layers, only `rest` is not empty."""

    stack: str  # up to and including "layers."
    layer: int | None
    in_experts: bool
    expert: int | None
    rest: str
    wrapper: str = ""  # between the layer and its experts

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not (match := _NUMBERED.fullmatch(text)):
            return cls("", None, False, None, text)
        stack, layer, wrapper, experts, expert, rest = match.groups()
        layer, expert = (number and int(number) for number in (layer, expert))
        return cls(stack, layer, bool(experts), expert, rest, wrapper or "")  # type: ignore[arg-type]

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"{self.layer}."
        expert = "" if self.expert is None else f"{self.expert}."
        experts = f"{self.wrapper}mlp.experts." * self.in_experts
        return f"{self.stack}{layer}{experts}{expert}{self.rest}"


def as_stored(text: str, a: Architecture) -> str:
    """A name from the rules, with prediction layers in a stack of their own."""
    if not a.num_nextn_predict_layers:
        return text
    name = Name.parse(text)
    if name.stack != DECODER or name.layer is None or name.layer not in a.prediction_layers:
        return text
    return str(name._replace(stack=PREDICTION, layer=name.layer - a.num_hidden_layers))


def as_in_rules(text: str, a: Architecture) -> str:
    """The inverse of `as_stored`."""
    if text.startswith(PREDICTION) and (name := Name.parse(text)).layer is not None:
        return str(name._replace(stack=DECODER, layer=name.layer + a.num_hidden_layers))
    return text


_WRAPPED = re.compile(r"(mtp\.layers\.\d+\.)(?=self_attention|mlp|input_layer|pre_mlp)")


def in_wrapper(text: str, wrapper: str) -> str:
    """A prediction layer holds an ordinary layer under one more name."""
    return _WRAPPED.sub(rf"\1{wrapper}.", text) if PREDICTION in text else text


def renamed(state: StateDict, rename: Callable[[str], str]) -> StateDict:
    """`state` with other names for its tensors and shards. Messages keep the keys of the files."""
    result = replace(state, tensors={}, shards={}, stored_names={})
    for old, tensor in state.tensors.items():
        result.add(rename(old), tensor, state.stored_names.get(old, old))
    for old, shards in state.shards.items():
        name, key = rename(old), state.stored_names[old]
        if name in result.shards:
            raise DamagedError(
                state.where, f"{key} and {result.stored_names[name]} both hold {name}"
            )
        result.shards[name], result.stored_names[name] = shards, key
    return result


def respell(name: str, spellings: Iterable[tuple[str, str]]) -> str:
    for old, new in spellings:
        name = name.replace(old, new)
    return name


def reverse(spellings: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(new, old) for old, new in spellings]
