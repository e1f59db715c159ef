"""A LoRA adapter in the neutral model's terms, and its merge into a model."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from weightferry.errors import RefusedError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.architecture import Architecture
from weightferry.model.edits import LAYOUT_FEATURES, edit_weights, scales, with_architecture
from weightferry.model.params import EMBEDDING, HEAD, Weight
from weightferry.tensors import Tensor
from weightferry.tensors.arithmetic import cast, scale
from weightferry.tensors.low_rank import PlusLowRank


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


class AdapterSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What an adapter records of itself, in the names of the framework that trained it."""

    kind: str  # such as LoRA or rsLoRA
    rank: int | None
    alpha: float | None
    targets: list[str]  # the kinds of module that have an adapter
    base_model: str | None  # a name on the hub, or a path on the machine that trained it
    bytes: int  # of its tensors
    rank_pattern: dict[str, int] = {}  # the modules with another rank
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []  # those that were trained in full


@dataclass(frozen=True)
class Adapter:
    """What LoRA training has learnt: an update for some weights, and others whole."""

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
        folded = scales(other, self.architecture)
        factors = {role: edit.factor for edit in folded for role in edit.roles}
        return replace(
            self,
            architecture=self.architecture.replace(
                **{e.multiplier: getattr(other, e.multiplier) for e in folded}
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
        """For the other order of RoPE's rows and the other centring of norms."""
        old = self.architecture
        new = old.replace(**{name: getattr(other, name) for name in LAYOUT_FEATURES})
        moved = edit_weights({w: u.b for w, u in self.updates.items()}, old, new, Findings())
        return replace(
            self,
            architecture=new,
            updates={w: update._replace(b=moved[w]) for w, update in self.updates.items()},
            replaced=edit_weights(self.replaced, old, new, findings),
        )


def untied(architecture: Architecture) -> Architecture:
    """An adapter can name the head also where the model stores none."""
    return architecture.replace(tie_word_embeddings=False)


def merge(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """The adapter must have been read for this model, which is in the adapter's layout."""
    ours, theirs = model.architecture, adapter.architecture
    if ours.tie_word_embeddings and not theirs.tie_word_embeddings:
        model = with_architecture(model, untied(ours), findings)
        findings.note(
            "The adapter trains the embedding and the output head separately, so they are no "
            "longer tied."
        )
    weights = dict(model.weights)
    if unknown := [w for w in (*adapter.replaced, *adapter.updates) if w not in weights]:
        raise RefusedError(f"{adapter.where} trains {some(unknown, 3)}, which the model lacks.")
    for weight, tensor in adapter.replaced.items():
        is_exact = ours.has_place_for(weight) and ours.use_of(weight) == "exact"
        weights[weight] = tensor if is_exact else cast(tensor, weights[weight].dtype)
    architecture = model.architecture.replace(vocab_size=weights[EMBEDDING].shape[0])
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
