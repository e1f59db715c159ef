"""How stored tensors relate to the neutral weights. A table of rules runs both ways.

    Rule("layers.{layer}.linear_qkv.*", "q", "k", "v", via=[Fuse(groups=key_value_heads)])

`*` stands for `weight` and for `bias`. A name without it holds the weight, or else the `part` that
its rule gives. Expert weights under a name without `{expert}` are stacked.
Where several rules have a role, the first is written, and the first that is present is read.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, TypeVar

from weightferry.errors import DamagedError, RefusedError, some
from weightferry.mapping.inventory import Inventory
from weightferry.model.architecture import Architecture
from weightferry.model.blocks.attention import Attention
from weightferry.model.blocks.base import Block
from weightferry.model.blocks.experts import Experts
from weightferry.model.params import Weight
from weightferry.tensors import DType, Shape, Tensor, Zeros, concat, stack
from weightferry.tensors.dtypes import FLOATS

_INDICES = DType.int32, DType.int64


class Step(ABC):
    """A rearrangement with its inverse."""

    @abstractmethod
    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]: ...

    @abstractmethod
    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        """`before` has the shapes that went into `apply`."""


@dataclass(frozen=True)
class Fuse(Step):
    """Join by rows. With `groups`, each group of the result has its share of every input."""

    groups: Callable[[Any], int] = lambda block: 1

    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]:
        return [fuse(tensors, self.groups(block))]

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        return unfuse(tensors[0], [shape[0] for shape in before], self.groups(block))


class Transpose(Step):
    """Store matrices as [in, out]."""

    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]:
        return [tensor.permute(1, 0) if len(tensor.shape) == 2 else tensor for tensor in tensors]

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        return self.apply(tensors, block)


@dataclass(frozen=True)
class AddAxes(Step):
    """Store with this many leading axes of size one."""

    count: int

    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]:
        return [tensor.reshape((1,) * self.count + tensor.shape) for tensor in tensors]

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        return [tensor.reshape(shape) for tensor, shape in zip(tensors, before, strict=True)]


def expert_rows(experts: Experts) -> int:
    """As the `groups` of `Fuse`, this makes the rows of an expert's gate and up alternate."""
    return experts.moe_intermediate_size


def key_value_heads(attention: Attention) -> int:
    return attention.num_key_value_heads


def fuse(tensors: Sequence[Tensor], groups: int) -> Tensor:
    if groups == 1:
        return concat(tensors)
    grouped = concat([_in_groups(tensor, groups) for tensor in tensors], axis=1)
    return _ungrouped(grouped)


def unfuse(tensor: Tensor, rows: Sequence[int], groups: int) -> list[Tensor]:
    if groups == 1:
        return tensor.split(0, rows)
    parts = _in_groups(tensor, groups).split(1, [count // groups for count in rows])
    return [_ungrouped(part) for part in parts]


def _in_groups(tensor: Tensor, groups: int) -> Tensor:
    return tensor.reshape((groups, tensor.shape[0] // groups, *tensor.shape[1:]))


def _ungrouped(tensor: Tensor) -> Tensor:
    return tensor.reshape((tensor.shape[0] * tensor.shape[1], *tensor.shape[2:]))


def require_one_dtype(name: str, tensors: Iterable[Tensor]) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise RefusedError(
            f"{name} would join tensors of {' and '.join(sorted(dtypes))}. "
            "Choose one type with --dtype."
        )


class Rule:
    """One stored name, the roles of the weights that it holds, and the steps that join them."""

    in_memory = True  # whether the loaded model has this name too, so that an adapter can use it

    def __init__(
        self,
        name: str,
        *roles: str,
        via: Sequence[Step] = (),
        expert_axis: int = 0,
        part: str = "weight",
    ) -> None:
        self.part = part
        self.name = name
        self.roles = roles
        self.steps = via
        self.expert_axis = expert_axis

    def renamed(self, name: str) -> Self:
        rule = copy(self)
        rule.name = name
        return rule

    def stacks(self, weight: Weight) -> bool:
        return weight.expert is not None and "{expert}" not in self.name

    def apply(self, tensors: list[Tensor], block: Block) -> Tensor:
        for step in self.steps:
            tensors = step.apply(tensors, block)
        return tensors[0]

    def stages(self, given: list[Shape], block: Block) -> list[list[Shape]]:
        """The shapes before each step, and after the last."""
        stages: list[list[Tensor]] = [[Zeros(shape, DType.float32) for shape in given]]
        for step in self.steps:
            stages.append(step.apply(stages[-1], block))
        return [[tensor.shape for tensor in stage] for stage in stages]

    def undo(self, stored: Tensor, stages: list[list[Shape]], block: Block) -> list[Tensor]:
        tensors = [stored]
        for number in reversed(range(len(self.steps))):
            tensors = self.steps[number].undo(tensors, stages[number], block)
        return tensors


AnyRule = TypeVar("AnyRule", bound=Rule)


def under(prefix: str, *rules: AnyRule) -> list[AnyRule]:
    return [rule.renamed(prefix + rule.name) for rule in rules]


def renamed_on_loading(*rules: Rule) -> list[Rule]:
    """For stored names that the framework changes as it loads them, so no adapter has them."""
    marked = [copy(rule) for rule in rules]
    for rule in marked:
        rule.in_memory = False
    return marked


# The weights in one stored tensor: a list for each stacked expert, or else just one list.
_Contents = list[list[Weight]]


def bind(
    rules: Iterable[AnyRule], weights: Mapping[Weight, object]
) -> Iterator[tuple[AnyRule, str, _Contents]]:
    """Each stored name that a rule gives to some of `weights`, whether or not another does too."""
    by_role = defaultdict(list)
    for weight in weights:
        by_role[weight.role].append(weight)
    for rule in rules:
        contents = defaultdict(list)
        *leading, last_role = rule.roles  # only the last is sure to exist: an MLP may have no gate
        for last in by_role[last_role]:
            _, part, layer, expert = last
            if part == rule.part or "*" in rule.name:
                name = rule.name.format(layer=layer, expert=expert).replace("*", part)
                member = [last]
                if leading:
                    others = (Weight(role, part, layer, expert) for role in leading)
                    member[:0] = filter(weights.__contains__, others)
                contents[name].append(member)
        for name, members in contents.items():
            yield rule, name, members


def write_weights(
    rules: Iterable[Rule], weights: Mapping[Weight, Tensor], architecture: Architecture
) -> dict[str, Tensor]:
    """The stored tensors, in the order of the weights."""
    unwritten = {weight: place for place, weight in enumerate(weights)}
    mixed = len({tensor.dtype for tensor in weights.values()}) > 1
    written = []
    for rule, name, contents in bind(rules, weights):
        if contents[0][0] not in unwritten:
            continue
        held = list(chain.from_iterable(contents))
        if mixed and len(held) > 1:
            require_one_dtype(name, map(weights.__getitem__, held))
        block = architecture.block_of(held[0])
        parts = [rule.apply([weights[w] for w in member], block) for member in contents]
        tensor = stack(parts, rule.expert_axis) if rule.stacks(held[0]) else parts[0]
        written.append((min(map(unwritten.pop, held)), name, tensor))
    assert not unwritten, f"no rule stores {some(unwritten)}"
    return {name: tensor for _, name, tensor in sorted(written)}


def read_weights(
    rules: Sequence[Rule],
    inventory: Inventory,
    architecture: Architecture,
    only: Mapping[Weight, Shape] | None = None,
) -> dict[Weight, Tensor]:
    """Take every weight of the architecture, or `only` these, from the inventory."""
    expected = architecture.shapes() if only is None else only
    found: dict[Weight, Tensor] = {}
    stages: dict[tuple[Rule, int, Shape], list[list[Shape]]] = {}  # alike in layers of one block
    for rule, name, contents in bind(rules, expected):
        first = contents[0][0]
        if first in found or name not in inventory:
            continue
        block = architecture.block_of(first)
        if (key := (rule, id(block), expected[first])) not in stages:
            stages[key] = rule.stages([expected[w] for w in contents[0]], block)
        known = stages[key]
        (shape,), axis = known[-1], rule.expert_axis
        if rule.stacks(first):
            whole = (*shape[:axis], len(contents), *shape[axis:])
            parts = _take(inventory, name, whole).unstack(axis)
        else:
            parts = [_take(inventory, name, shape, is_exact=architecture.use_of(first) == "exact")]
        for member, part in zip(contents, parts, strict=True):
            found.update(zip(member, rule.undo(part, known, block), strict=True))

    if len(found) < len(expected):
        lacking = some(_lacking(rules, expected, found))
        if others := inventory.untaken():
            lacking += f". It has others, which they do not call for: {some(others, 2)}"
        raise DamagedError(
            inventory.where,
            f"its settings call for tensors that it lacks: {lacking}",
            "Look for a missing shard, or correct a setting with --set.",
        )
    return {weight: found[weight] for weight in expected}


def _lacking(
    rules: Sequence[Rule], expected: Mapping[Weight, Shape], found: Mapping[Weight, Tensor]
) -> Iterable[object]:
    """The names under which the weights that were not found would be written."""
    names: dict[Weight, str] = {}
    for _, name, contents in bind(rules, expected):
        for weight in chain.from_iterable(contents):
            names.setdefault(weight, name)
    return dict.fromkeys(names.get(weight, weight) for weight in expected if weight not in found)


def _take(inventory: Inventory, name: str, shape: Shape, *, is_exact: bool = False) -> Tensor:
    """Checks the type and the shape. A weight that `is_exact` may be a table of indices."""
    tensor, shown = inventory.take(name), inventory.stored_name(name)
    if tensor.dtype not in FLOATS and not (is_exact and tensor.dtype in _INDICES):
        raise RefusedError(
            f"{inventory.where}: {shown} is {tensor.dtype}, quantised in a way that weightferry "
            "cannot decode. It reads the schemes that a quantization_config declares. "
            "Restore that, or convert the unquantised checkpoint."
        )
    if tensor.shape != shape:
        raise DamagedError(
            inventory.where,
            f"{shown} has the shape {list(tensor.shape)}, but its settings imply {list(shape)}",
            "Check that the settings belong to these weights, or correct one with --set.",
        )
    return tensor
