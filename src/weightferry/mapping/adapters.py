"""Takes the matrices of a LoRA adapter from stored tensors, by the rules of its dialect."""

from collections.abc import Sequence

from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Fuse, Rule, bind, read_weights
from weightferry.model import Architecture, Weight
from weightferry.model.adapter import Update
from weightferry.model.blocks.base import Block
from weightferry.tensors import Shape, Tensor
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.low_rank import as_matrix

MOST_RANK = 8192


def take_factors(
    inventory: Inventory, b_name: str, a_name: str, *, dimensions: int = 2
) -> tuple[Tensor, Tensor] | None:
    """As matrices. Those of a convolution are stored with as many `dimensions` as its weight."""
    present = [name for name in (b_name, a_name) if name in inventory]
    if not present:
        return None
    shown = inventory.stored_name(present[0])
    if len(present) == 1:
        raise DamagedError(
            inventory.where, f"it has {shown}, but not the other matrix of that pair"
        )
    b, a = inventory.take(b_name), inventory.take(a_name)
    if b.shape == a.shape == (0,):
        raise DamagedError(
            inventory.where,
            f"{shown} is empty, as when ZeRO-3 saves an adapter without gathering it",
            "Name the step's global_step folder instead, which has the ranks' parts.",
        )
    if any(tensor.dtype not in FLOATS or len(tensor.shape) != dimensions for tensor in (b, a)):
        raise DamagedError(inventory.where, f"{shown} and its partner are not matrices of floats")
    return b.reshape(as_matrix(b.shape)), a.reshape(as_matrix(a.shape))


def unfuse(
    update: Update, rule: Rule, parts: Sequence[Shape], block: Block, shown: str
) -> list[Update]:
    """One update for each weight that `rule` joins. They share `a` and divide the rows of `b`."""
    rows, rank = sum(shape[0] for shape in parts), update.rank
    if (update.b.shape, update.a.shape) != ((rows, rank), (rank, parts[0][1])):
        raise RefusedError(
            f"{shown} is {list(update.b.shape)} times {list(update.a.shape)}, but the model's "
            f"weight is {[rows, parts[0][1]]}. Check that the adapter was trained on this model."
        )
    if not 0 < rank <= MOST_RANK:
        raise DamagedError(
            shown, f"its rank {rank:,} is not between 1 and the limit of {MOST_RANK:,}"
        )
    pieces = fusion_of(rule).undo([update.b], list(parts), block)
    return [update._replace(b=piece) for piece in pieces]


def fusion_of(rule: Rule) -> Fuse:
    return next((step for step in rule.steps if isinstance(step, Fuse)), Fuse())


def take_replaced(
    rules: Sequence[Rule], inventory: Inventory, architecture: Architecture, findings: Findings
) -> dict[Weight, Tensor]:
    """The whole weights among an adapter's tensors, unless `--drop` names them."""
    every = architecture.shapes()
    present = {
        weight: every[weight]
        for _, name, contents in bind(rules, every)
        if name in inventory and not findings.drops(inventory.stored_name(name))
        for member in contents
        for weight in member
    }
    return read_weights(rules, inventory, architecture, present)
