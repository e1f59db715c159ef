"""Takes optimizer state along with the weights.

The masters and the two moments are three more models of the same architecture. The dialects only
move elements, so each of the three passes through them as the weights did.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from weightferry.dialects.interface import Dialect
from weightferry.errors import RefusedError, some
from weightferry.findings import Findings
from weightferry.model import Model, edits
from weightferry.model.training import SLOTS, Slot
from weightferry.pipeline.input import Input
from weightferry.state_dict import StateDict, Training
from weightferry.tensors import DType, Tensor, Zeros, concat
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.generated import Constant


def for_output(found: Input, model: Model | None, dialect: Dialect, findings: Findings) -> Training:
    """`model` is the one that `dialect` writes, or None for a source that passes by name."""
    saved = found.source.state.saved_training
    assert saved
    if model and saved.copied_by == dialect.name:
        _edits_to_follow(found, model)  # which refuses any that change values
        return Training(saved.settings(), {}, frozenset())
    settings, (slots, is_trained) = saved.settings(), following(found, model, findings)

    def named(weights: dict[Any, Tensor]) -> dict[str, Tensor]:
        if model is None:
            return weights
        return dialect.write(replace(model, weights=weights), Findings()).tensors

    return Training(
        settings,
        {slot: named(each) for slot, each in slots.items()},
        untrained=frozenset(_zeros_in(named(is_trained) if is_trained else {})),
        frozen=tuple(_zeros_in(is_trained if is_trained and model else {})),
    )


def following(
    found: Input, model: Model | None, findings: Findings
) -> tuple[dict[Slot, dict[Any, Tensor]], dict[Any, Tensor] | None]:
    """The slots, and the marks of what is trained, as they are for the weights of `model`.

    `model` is the source after any edits. Without one, the keys are the stored names.
    """
    states, is_trained = _stored(found, findings)
    follow = _edits_to_follow(found, model) if model else []

    def carried(state: StateDict, *, is_master: bool = False) -> dict[Any, Tensor]:
        if model is None:
            return state.tensors
        stored = _as_model(found, state)
        weights = stored.weights
        for edit in follow:
            if is_master or isinstance(edit, edits.Permute):
                weights |= edit.changes(weights, stored.architecture, Findings())
        if found.known_model:  # rows that were cut off do not come back as padding
            for weight, kept in found.model.weights_used_as("vocabulary").items():
                weights[weight] = weights[weight].narrow(0, 0, kept.shape[0])
        return {
            weight: _with_rows_of(tensor, weights.get(weight), is_master=is_master)
            for weight, tensor in model.weights.items()
        }

    slots = {slot: carried(state, is_master=slot == "master") for slot, state in states.items()}
    return slots, carried(is_trained) if is_trained else None


def _stored(found: Input, findings: Findings) -> tuple[dict[Slot, StateDict], StateDict | None]:
    """The slots with a tensor for every weight, and ones and zeros for which are trained."""
    state = found.source.state
    assert state.saved_training
    saved = state.saved_training.slots(found.as_read, findings)

    def filled(given: StateDict, default: Callable[[str, Tensor], Tensor]) -> StateDict:
        def each(name: str, weight: Tensor, stored: Tensor | None) -> Tensor:
            if stored and stored.shape != weight.shape:
                raise RefusedError(
                    f"{state.where}: the optimizer has the shape {list(stored.shape)} for {name}, "
                    f"which is {list(weight.shape)}."
                )
            tensor = stored or default(name, weight)
            return cast(tensor, DType.float32) if tensor.dtype in FLOATS else tensor

        tensors = {
            name: each(name, weight, given.tensors.get(name))
            for name, weight in state.tensors.items()
        }
        shards = {}
        for name, ranks in state.shards.items():
            stored = [shard.tensor for shard in given.shards.get(name, ())]
            pairs = zip_longest(ranks, stored)
            shards[name] = [own._replace(tensor=each(name, own.tensor, t)) for own, t in pairs]
        return replace(state, tensors=tensors, shards=shards)

    def zeros(name: str, weight: Tensor) -> Tensor:
        return Zeros(weight.shape, DType.float32)

    slots = {
        slot: filled(saved.get(slot, StateDict()), (lambda _, w: w) if slot == "master" else zeros)
        for slot in SLOTS
    }
    trained = saved["exp_avg"].tensors.keys() | saved["exp_avg"].shards.keys()
    if trained >= state.tensors.keys() | state.shards.keys():
        return slots, None
    return slots, filled(StateDict(), lambda n, w: Constant(w.shape, DType.float32, n in trained))


def _as_model(found: Input, state: StateDict) -> Model:
    """What the dialect finds was told already, when it read the weights."""
    findings = Findings(found.findings.drop, found.findings.accept)
    return found.source.dialect.read(state, found.read_options, findings)


def _edits_to_follow(found: Input, model: Model) -> list[edits.Edit]:
    """Any other change would make training go on differently."""
    assert found.as_read
    old, new = found.as_read.architecture, model.architecture
    if old.vocab_size > new.vocab_size:
        old = old.replace(vocab_size=new.vocab_size)  # padding was cut off
    needed = edits.edits(old, new)
    harmless = edits.Permute | edits.Shift | edits.Pad
    changed = [
        *edits.losses(old, new),
        *(name for name, edit in needed.items() if not isinstance(edit, harmless)),
        *(f"the weights by {name}" for name in ("lora", "undo") if found.request.options.get(name)),
        *(["the weights by quantising them"] if model.is_quantised else []),
    ]
    if changed:
        raise RefusedError(
            f"The optimizer state would not fit the output, which changes {some(changed)}."
        )
    return [edit for edit in needed.values() if not isinstance(edit, edits.Pad)]


def _with_rows_of(weight: Tensor, slot: Tensor | None, *, is_master: bool) -> Tensor:
    """Cuts the vocabulary's padding off, or adds it as a parameter that has not been trained."""
    if slot is None:  # a weight that the target stores and the model does not use
        return cast(weight, DType.float32) if is_master else Zeros(weight.shape, DType.float32)
    if slot.shape == weight.shape:
        return slot
    rows, wanted = slot.shape[0], weight.shape[0]
    if wanted < rows:
        return slot.narrow(0, 0, wanted)
    added = weight.narrow(0, rows, wanted - rows)
    return concat([slot, cast(added, slot.dtype) if is_master else Zeros(added.shape, slot.dtype)])


def _zeros_in(marks: Mapping[Any, Tensor]) -> list[Any]:
    """Of a fused tensor, the first and the last part are asked."""

    def corner(tensor: Tensor, *, last: bool) -> bool:
        for axis, size in enumerate(tensor.shape):
            tensor = tensor.narrow(axis, (size - 1) * last, 1)
        return bool(tensor.read().any())

    return [
        name
        for name, tensor in marks.items()
        if not (tensor.size and (corner(tensor, last=False) or corner(tensor, last=True)))
    ]
