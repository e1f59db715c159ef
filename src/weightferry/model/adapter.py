"""A LoRA adapter in the neutral model's terms, and its merge into a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from weightferry.errors import DamagedError, RefusedError, some
from weightferry.model import Model
from weightferry.model.architecture import SCALES, Architecture
from weightferry.model.findings import Findings
from weightferry.model.inventory import Inventory
from weightferry.model.restating import folded_scales, restate, restate_weights
from weightferry.model.rules import Fuse, Rule, bind, read_weights
from weightferry.model.weights import Weight, shapes
from weightferry.tensors import Shape, Tensor
from weightferry.tensors.arithmetic import cast, scale
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.low_rank import PlusLowRank

MOST_RANK = 8192
EMBEDDING, HEAD = Weight("embedding"), Weight("head")


class Update(NamedTuple):
    """Adds `b @ a * factor` to a weight."""

    b: Tensor  # [out, rank]
    a: Tensor  # [rank, in]
    alpha: float
    stabilised: bool = False  # rsLoRA

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def factor(self) -> float:
        return float(self.alpha / (self.rank**0.5 if self.stabilised else self.rank))


@dataclass(frozen=True)
class Adapter:
    where: object
    architecture: Architecture  # of the model with the adapter on it
    updates: dict[Weight, Update]
    replaced: dict[Weight, Tensor]  # weights that were trained whole
    family: str | None = None
    base_name: str | None = None  # on the hub
    files: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.updates:
            raise RefusedError(
                f"{self.where} has no LoRA matrices under the names of this model's layers. "
                "Check that the adapter was trained on this model."
            )

    def tensors(self) -> dict[Weight, Tensor]:
        factors = {
            weight._replace(part=part): tensor
            for weight, update in self.updates.items()
            for part, tensor in (("lora_a", update.a), ("lora_b", update.b))
        }
        return factors | self.replaced

    def in_layout_of(self, other: Architecture, findings: Findings) -> "Adapter":
        """For weights whose rows are in another order, or that lack the scales that ours hold."""
        return self._reordered_as(other, findings)._without_scales_of(other)

    def _without_scales_of(self, other: Architecture) -> "Adapter":
        """Where training had `other`'s scales in the weights, it has them in the updates too."""
        folded = folded_scales(other, self.architecture)
        factors = {role: factor for name, factor in folded.items() for role in SCALES[name]}
        return replace(
            self,
            architecture=structs.replace(
                self.architecture, **{name: getattr(other, name) for name in folded}
            ),
            updates={
                w: update._replace(alpha=update.alpha / factors.get(w.role, 1))
                for w, update in self.updates.items()
            },
            replaced={
                w: scale(tensor, 1 / factors[w.role]) if w.role in factors else tensor
                for w, tensor in self.replaced.items()
            },
        )

    def _reordered_as(self, other: Architecture, findings: Findings) -> "Adapter":
        """That moves rows of `b` and nothing else."""
        old = self.architecture
        new = structs.replace(
            old,
            rope_interleaved=other.rope_interleaved,
            zero_centered_norms=other.zero_centered_norms,
        )
        moved = restate_weights({w: u.b for w, u in self.updates.items()}, old, new, Findings())
        return replace(
            self,
            architecture=new,
            updates={w: update._replace(b=moved[w]) for w, update in self.updates.items()},
            replaced=restate_weights(
                self.replaced, old, new, findings if self.replaced else Findings()
            ),
        )


def untied(architecture: Architecture) -> Architecture:
    """An adapter can name the head also where the model stores none."""
    return structs.replace(architecture, tie_word_embeddings=False)


def take_factors(inventory: Inventory, b_name: str, a_name: str) -> tuple[Tensor, Tensor] | None:
    present = [name for name in (b_name, a_name) if name in inventory]
    if not present:
        return None
    shown = inventory.stored_name(present[0])
    if len(present) == 1:
        raise DamagedError(
            inventory.where, f"it has {shown}, but not the other matrix of that pair"
        )
    b, a = inventory.take(b_name), inventory.take(a_name)
    if any(tensor.dtype not in FLOATS or len(tensor.shape) != 2 for tensor in (b, a)):
        raise DamagedError(inventory.where, f"{shown} and its partner are not matrices of floats")
    return b, a


def unfuse(
    update: Update, rule: Rule, parts: Sequence[Shape], architecture: Architecture, shown: str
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
    pieces = fusion_of(rule).undo([update.b], list(parts), architecture)
    return [update._replace(b=piece) for piece in pieces]


def fusion_of(rule: Rule) -> Fuse:
    return next((step for step in rule.steps if isinstance(step, Fuse)), Fuse())


def take_replaced(
    rules: Sequence[Rule], inventory: Inventory, architecture: Architecture, findings: Findings
) -> dict[Weight, Tensor]:
    """The whole weights among an adapter's tensors, unless `--drop` names them."""
    every = shapes(architecture)
    present = {
        weight: every[weight]
        for _, name, contents in bind(rules, every)
        if name in inventory and not findings.drops(inventory.stored_name(name))
        for member in contents
        for weight in member
    }
    return read_weights(rules, inventory, architecture, present)


def merge(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """The adapter must have been read for this model, which is in the adapter's layout."""
    ours, theirs = model.architecture, adapter.architecture
    if ours.tie_word_embeddings and not theirs.tie_word_embeddings:
        model = restate(model, untied(ours), findings)
        findings.note("The adapter trains the embedding and the head apart, so they are untied.")
    weights = dict(model.weights)
    if unknown := [w for w in (*adapter.replaced, *adapter.updates) if w not in weights]:
        raise RefusedError(f"{adapter.where} trains {some(unknown, 3)}, which the model lacks.")
    for weight, tensor in adapter.replaced.items():
        weights[weight] = cast(tensor, weights[weight].dtype)
    architecture = structs.replace(model.architecture, vocab_size=weights[EMBEDDING].shape[0])
    if architecture.vocab_size != ours.vocab_size:
        findings.note(f"The adapter resizes the vocabulary to {architecture.vocab_size:,}.")
    if HEAD in weights and weights[HEAD].shape != weights[EMBEDDING].shape:
        raise RefusedError(
            f"{adapter.where} resizes only one of the embedding and the head. Save the adapter "
            "with both, or merge it into the resized model."
        )
    for weight, update in adapter.updates.items():
        weights[weight] = PlusLowRank(weights[weight], update.b, update.a, update.factor)
    replacing = f", and replaced {len(adapter.replaced):,}" if adapter.replaced else ""
    findings.note(f"Merged {adapter.where} into {len(adapter.updates):,} weights{replacing}.")
    return replace(model, architecture=architecture, weights=weights)
