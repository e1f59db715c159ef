"""Edits: changes to the weights that let another architecture compute the same function.

A target seldom has every feature of a model. Where an edit makes up for the difference, the
conversion goes on. A difference that none makes up for is a loss, and stops it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from weightferry.errors import RefusedError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.architecture import BIASES, DEFAULTS, Architecture
from weightferry.model.blocks import KINDS
from weightferry.model.blocks.base import Block
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.model.compare import paired_blocks, real_differences
from weightferry.model.params import EMBEDDING, HEAD, Param, Weight
from weightferry.tensors import Tensor, Zeros, concat
from weightferry.tensors.arithmetic import offset, scale
from weightferry.tensors.padding import Padded

Weights = dict[Weight, Tensor]

_CENTRINGS = "zero_centered_norms", "zero_centered_gated_norm"
# The features that say only how weights are stored, and not what they compute.
LAYOUT_FEATURES = "rope_interleaved", *_CENTRINGS


class Edit(ABC):
    """Makes up for a difference in one feature."""

    @abstractmethod
    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        """The weights that it adds or replaces. `weights` may be only some of a model's."""


class Untie(Edit):
    """Stores the embedding a second time, as the head."""

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        return {HEAD: weights[EMBEDDING]} if old.has_head else {}


@dataclass(frozen=True)
class Pad(Edit):
    """Gives the vocabulary this many rows. With fewer than it has, that cuts padding off."""

    rows: int

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        return {
            w: self._resized(t) for w, p, t in _with_params(weights, old) if p.use == "vocabulary"
        }

    def _resized(self, tensor: Tensor) -> Tensor:
        if self.rows <= tensor.shape[0]:
            return tensor.narrow(0, 0, self.rows)
        return Padded(tensor, self.rows)


class Permute(Edit):
    """Reorders the rows that RoPE rotates, from neighbouring pairs to two halves or back."""

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        return {
            weight: self._reordered(tensor, *param.rope, interleaved=old.rope_interleaved)
            for weight, param, tensor in _with_params(weights, old)
            if param.rope
        }

    @staticmethod
    def _reordered(
        tensor: Tensor, head_size: int, start: int, count: int, *, interleaved: bool
    ) -> Tensor:
        heads, rest = tensor.shape[0] // head_size, tensor.shape[1:]
        by_head = tensor.reshape((heads, head_size, *rest))
        before, rotated, after = by_head.split(1, [start, count, head_size - start - count])
        grid = (count // 2, 2) if interleaved else (2, count // 2)
        swapped = rotated.reshape((heads, *grid, *rest)).permute(0, 2, 1, *range(3, 3 + len(rest)))
        return concat([before, swapped.reshape(rotated.shape), after], axis=1).reshape(tensor.shape)


@dataclass(frozen=True)
class Scale(Edit):
    """Multiplies a multiplier, such as `embedding_scale`, into the weights that absorb it."""

    multiplier: str
    factor: float
    roles: frozenset[str]

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        scaled = {w: scale(t, self.factor) for w, t in weights.items() if w.role in self.roles}
        roles = " and ".join(dict.fromkeys(weight.role for weight in scaled))
        findings.warn(
            f"{self.multiplier} is multiplied into the {roles} weights, since the output has no "
            "setting for it. That can round their values."
        )
        return scaled


@dataclass(frozen=True)
class Shift(Edit):
    """Adds one to the gains of norms, or takes it off, where only one side centres them on zero."""

    new: Architecture

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        shifted = {}
        for weight, param, tensor in _with_params(weights, old):
            kept = param.gain and weight.part == "weight" and self.new.has_place_for(weight)
            if kept and param.gain != self.new.param(weight).gain:
                amount = 1.0 if param.gain == "zero_centered" else -1.0
                shifted[weight] = offset(tensor, amount)
                findings.warn(
                    f"Shifted the norm weights by {amount:+g}, because one of the two formats "
                    "stores them as their difference from 1. In a 16-bit type that can round "
                    "their values, which --dtype float32 avoids."
                )
        return shifted


class AddBias(Edit):
    """Gives the target the biases that it must have, as zeros."""

    def changes(self, weights: Weights, old: Architecture, findings: Findings) -> Weights:
        return {}  # `with_architecture` adds whichever are missing once the other edits are made


def _with_params(weights: Weights, a: Architecture) -> Iterator[tuple[Weight, Param, Tensor]]:
    return ((w, a.param(w), tensor) for w, tensor in weights.items() if a.has_place_for(w))


def _edit_for(name: str, old: Architecture, new: Architecture) -> Edit | None:
    match name:
        case "tie_word_embeddings":
            return None if new.tie_word_embeddings else Untie()
        case "vocab_size":
            return Pad(new.vocab_size) if new.vocab_size > old.vocab_size else None
        case "rope_interleaved":
            can_reorder = all(block.can_reorder_rope for _, block in old.blocks)
            return Permute() if can_reorder else None
    if name in _CENTRINGS:
        return Shift(new)
    if name in BIASES:
        return AddBias() if getattr(new, name) else None
    return _scale_for(name, old, new)


def _scale_for(name: str, old: Architecture, new: Architecture) -> Scale | None:
    """If the feature is a multiplier that the target lacks, and every block can absorb it."""
    if name not in DEFAULTS or DEFAULTS[name] not in (None, getattr(new, name)):
        return None
    if old.tie_word_embeddings and not new.tie_word_embeddings:
        old = old.replace(tie_word_embeddings=False)
    roles: set[str] = set()
    for block in {block for a in (old, new) for _, block in a.blocks if name in block.defaults()}:
        if not (absorbing := block.roles_absorbing(name)):
            return None
        roles |= absorbing
    if not roles or not any(name in block.defaults() for _, block in new.blocks):
        return None
    return Scale(name, old.multiplier(name) / new.multiplier(name), frozenset(roles))


def edits(old: Architecture, new: Architecture) -> dict[str, Edit]:
    """The features that really differ and that an edit makes up for, with that edit."""
    found = {name: _edit_for(name, old, new) for name in real_differences(old, new)}
    return {name: edit for name, edit in found.items() if edit}


def losses(old: Architecture, new: Architecture) -> list[str]:
    """The features in which `new` computes something else, whatever is done to the weights."""
    return [name for name in real_differences(old, new) if not _edit_for(name, old, new)]


def scales(old: Architecture, new: Architecture) -> list[Scale]:
    return [edit for edit in edits(old, new).values() if isinstance(edit, Scale)]


def missing_kinds(old: Architecture, new: Architecture) -> list[type[Block]]:
    """The kinds of block of `old` in whose place `new` has another kind, or nothing."""
    pairs = paired_blocks(old, new)
    missing = {type(ours) for ours, theirs in pairs if type(ours) is not type(theirs)}
    return [kind for kind in KINDS if kind in missing]


def needs_new_weights(old: Architecture, new: Architecture) -> bool:
    """Whether `new` has weights that no edit can make from those of `old`."""
    have = old.shapes()
    return any(
        have.get(weight) != shape
        and weight.part != "bias"
        and new.param(weight).use != "vocabulary"
        and not new.param(weight).unused
        for weight, shape in new.shapes().items()
    )


def nearest(ours: Architecture, read_back: Callable[[Architecture], Architecture]) -> Architecture:
    """What a target makes of `ours`, where `read_back` writes its settings and reads them again.

    Tied weights cannot absorb a multiplier, so the head is untied if that loses less.
    """
    held = read_back(ours)
    if not ours.tie_word_embeddings or not (lost := losses(ours, held)):
        return held
    untied = ours.replace(tie_word_embeddings=False)
    if any(block.roles_absorbing(name) for name in lost for _, block in untied.blocks):
        return min(held, read_back(untied), key=lambda theirs: len(losses(ours, theirs)))
    return held


def closest(ours: Architecture, candidates: Mapping[str, Architecture], named: str | None) -> str:
    """The one that loses least; then the one named; then the one that changes least; the first."""

    def cost(name: str) -> tuple[int, int, bool, int]:
        theirs = candidates[name]
        lost = len(missing_kinds(ours, theirs)), len(losses(ours, theirs))
        return *lost, name != named, len(real_differences(ours, theirs))

    return min(candidates, key=cost)


def with_architecture(model: Model, new: Architecture, findings: Findings) -> Model:
    """The model, edited to have the architecture `new`. The caller has agreed to the `losses`."""
    old = model.architecture
    if new == old:
        return model
    weights = edit_weights(model.weights, old, new, findings)
    return replace(model, architecture=new, weights=_exactly_those_of(new, weights, findings))


_ORDER = Untie, Permute, Scale, Shift, AddBias, Pad  # padding is the mean of the edited rows


def edit_weights(
    weights: Mapping[Weight, Tensor], old: Architecture, new: Architecture, findings: Findings
) -> Weights:
    needed: list[Edit] = []
    for edit in edits(old, new).values():
        if edit not in needed:  # one `Shift` makes up for the centring of every kind of norm
            needed.append(edit)
    if new.vocab_size < old.vocab_size:
        needed.append(Pad(new.vocab_size))
    edited = dict(weights)
    for edit in sorted(needed, key=lambda edit: _ORDER.index(type(edit))):
        edited |= edit.changes(edited, old, findings)
    return edited


def _exactly_those_of(architecture: Architecture, weights: Weights, findings: Findings) -> Weights:
    complete: Weights = {}
    for weight, shape in architecture.shapes().items():
        tensor = weights.pop(weight, None)
        if tensor is None and weight.part == "bias":
            tensor = Zeros(shape, complete[weight._replace(part="weight")].dtype)
            findings.note("The target has biases that the source lacks. They are written as zeros.")
        elif tensor is None and architecture.param(weight).unused:
            tensor = Zeros(shape, complete[EMBEDDING].dtype)
            findings.note("The target stores weights that the model never uses. They are zeros.")
        if tensor is None or tensor.shape != shape:
            raise RefusedError(
                f"The target needs a weight that the source does not have: {weight} of shape "
                f"{list(shape)}. No option can supply it, so choose another target."
            )
        complete[weight] = tensor
    if OpaqueTower in architecture.kinds:
        complete |= {w: weights.pop(w) for w in list(weights) if w.role == OpaqueTower.role}
    if weights:
        findings.leave_behind(f"weights that the target has no place for: {some(weights)}")
    return complete
