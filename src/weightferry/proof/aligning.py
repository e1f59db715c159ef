"""Brings two models to one form, so that only what changes their function is left to differ."""

from collections.abc import Callable
from dataclasses import replace

from weightferry.errors import show
from weightferry.findings import Findings
from weightferry.model import Model, Weight
from weightferry.model.compare import differences_in_use, real_differences
from weightferry.model.edits import losses, with_architecture
from weightferry.proof.passes import Pass
from weightferry.proof.values import Tolerance, gaps
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.tensors import Tensor, Zeros
from weightferry.tensors.arithmetic import Formula, cast
from weightferry.tensors.padding import MeanRows


def align(a: Model, b: Model, reading: Pass, notes: list[str]) -> tuple[Model, Model]:
    first, second = _without_new_padding(*_without_padding(a, b, reading, notes), reading, notes)
    before = first.architecture, second.architecture
    first = _towards(first, second)
    second = _towards(second, first)
    left = differences_in_use(first.architecture, second.architecture)
    for name in (*real_differences(*before), "max_position_embeddings"):
        ours, theirs = (getattr(architecture, name) for architecture in before)
        if name not in left and ours != theirs:
            notes.append(
                f"{name} is {show(ours)} in A and {show(theirs)} in B, which by itself does not "
                "make them compute anything else."
            )
    return _rounded(first, a, second), _rounded(second, b, first)


def _towards(model: Model, other: Model) -> Model:
    """Take each of the other's settings that the weights can make up for."""
    ours, theirs = model.architecture, other.architecture
    names = set(real_differences(ours, theirs)) - {*losses(ours, theirs), "vocab_size"}
    if theirs.zero_centered_norms:  # always towards the plain form, so that A and B can swap
        names.discard("zero_centered_norms")
    nearer = ours.replace(**{name: getattr(theirs, name) for name in names})
    return with_architecture(model, nearer, Findings())


def _rounded(model: Model, original: Model, other: Model) -> Model:
    """Values that are worked out, not stored, take the other's type, as in a conversion."""

    def is_computed(model: Model, weight: Weight) -> bool:
        return isinstance(model.weights.get(weight), Formula)

    rounded = {
        weight: cast(tensor, other.weights[weight].dtype)
        for weight, tensor in model.weights.items()
        if weight in other.weights
        and (is_computed(model, weight) or is_computed(original, weight))
        and not is_computed(other, weight)
    }
    return replace(model, weights=model.weights | rounded)


def _without_padding(a: Model, b: Model, reading: Pass, notes: list[str]) -> tuple[Model, Model]:
    rows, most = sorted(model.architecture.vocab_size for model in (a, b))
    longer, shorter = (a, b) if a.architecture.vocab_size == most else (b, a)
    if rows == most or not _is_padding(longer, shorter, reading):
        return a, b
    notes.append(
        f"{'A' if longer is a else 'B'} pads its vocabulary from {rows:,} rows to {most:,}."
    )
    return _cut(a, rows), _cut(b, rows)


def _is_padding(model: Model, shorter: Model, reading: Pass) -> bool:
    """Rows that no token reaches, that the format is known to add, or that are filler."""
    padding, rows = model.run.padding, int(shorter.architecture.vocab_size)
    if tokens := Tokenizer(model.files).size or Tokenizer(shorter.files).size:
        return tokens <= rows
    most = model.architecture.vocab_size
    if padding and padding.at_least <= rows and padding.explains(rows, most):
        return True
    # Megatron's NullTokenizer counts the first padding row of an imported model as an id.
    if (
        padding
        and padding.exact
        and padding.at_least == most == rows + 1
        and max(padding.multiples) > 1
    ):
        return True
    return _is_filler_from(rows, model, reading)


def _without_new_padding(
    a: Model, b: Model, reading: Pass, notes: list[str]
) -> tuple[Model, Model]:
    """One side was cut to its tokenizer and padded again, so only it ends in filler."""
    rows = a.architecture.vocab_size
    if rows != b.architecture.vocab_size:
        return a, b
    padded = [model for model in (a, b) if _may_end_in_filler(model, reading)]
    if len(padded) != 1:
        return a, b
    tokens = max(Tokenizer(model.files).size or 0 for model in (a, b))
    if not 0 < tokens < rows or not _is_filler_from(tokens, padded[0], reading):
        return a, b
    side = "A" if padded[0] is a else "B"
    notes.append(f"Past the tokenizer's {tokens:,} rows, only {side} has zeros or the mean row.")
    return _cut(a, tokens), _cut(b, tokens)


def _may_end_in_filler(model: Model, reading: Pass) -> bool:
    """A quick look at the last two rows, which spares most comparisons a tokenizer's parsing."""
    last = model.architecture.vocab_size - 1
    return _has_from(last, model, reading, _zeros) or (
        last > 0 and _has_from(last, model, reading, lambda real, _: real.narrow(0, last - 1, 1))
    )


def _is_filler_from(row: int, model: Model, reading: Pass) -> bool:
    """Other converters pad with zeros, and we pad with the mean row."""
    return any(_has_from(row, model, reading, filler) for filler in (_zeros, MeanRows))


def _zeros(real: Tensor, count: int) -> Tensor:
    return Zeros((count, real.shape[1]), real.dtype)


def _has_from(
    row: int, model: Model, reading: Pass, filler: Callable[[Tensor, int], Tensor]
) -> bool:
    """Whether the rows from `row` on are what `filler` makes of those before them."""
    count = model.architecture.vocab_size - row
    pairs: dict[object, tuple[Tensor, Tensor]] = {
        weight: (tensor.narrow(0, row, count), filler(tensor.narrow(0, 0, row), count))
        for weight, tensor in model.weights_used_as("vocabulary").items()
    }
    return not gaps(pairs, Tolerance(), reading)


def _cut(model: Model, rows: int) -> Model:
    return with_architecture(model, model.architecture.replace(vocab_size=rows), Findings())
