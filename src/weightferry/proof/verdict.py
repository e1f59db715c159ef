"""What the losses of a model, and of the model with each slip undone, say about it."""

from collections.abc import Mapping
from math import inf, isfinite, log, sqrt
from typing import Any

import msgspec
from numpy.typing import NDArray

from weightferry.model import Model
from weightferry.model.blocks.towers import Tower
from weightferry.proof import slips
from weightferry.proof.slips import Slip
from weightferry.proof.undoings import Mender

Losses = NDArray[Any]  # one for each predicted token

NEAR_CHANCE = 0.8  # of the loss of guessing. Knowing only how common each token is gives 0.65.
LEAST_GAIN = 0.05  # in nats
LEAST_STANDARD_ERRORS = 3.0
CLEAR_SHARE = 0.25  # of the loss: such a gain counts even on a short text, where the noise is large


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    undo: str
    meaning: str
    loss: float | None  # on the first `Verdict.trial_tokens`; None for NaN or infinity
    clearly_lower: bool


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """What `check` found. Losses are in nats for each token."""

    ok: bool
    problem: str | None
    slip: str | None  # for `--undo`
    source: str
    tokens: int
    loss: float | None  # None for NaN or infinity
    chance_loss: float
    trial_tokens: int
    loss_on_trial_tokens: float | None
    trials: list[Trial]  # lowest loss first
    notes: list[str]
    harmful_padding: bool = False  # if so, `loss` includes it, as the framework's would


def suspects(model: Model) -> dict[Slip, Mender]:
    """The slips that could have befallen this model unnoticed, and that change its function."""
    a = model.architecture
    # A transposed matrix of another shape would have been refused.
    square = dict.fromkeys(
        weight.role
        for weight, tensor in model.weights.items()
        if tensor.shape == tensor.shape[:1] * 2 and weight.layer is not None
        if not isinstance(a.block_of(weight), Tower)
    )
    tried = [slip for slip in slips.usual() if slip.name != "transposed"]
    if a.qk_norm:  # whose weights a converter may or may not have moved with the rows
        tried += [s._replace(roles=("q", "k")) for s in tried if s.name.startswith("rope")]
    tried += [Slip("transposed", roles=(role,)) for role in square]
    if len(square) > 1:
        tried.append(Slip("transposed", roles=tuple(square)))
    menders = {slip: slip.mender(model) for slip in tried}
    # Experts are alike, so the first few tell whether a slip fits.
    few = [w for w in model.weights if (w.expert or 0) < 3 and not isinstance(a.block_of(w), Tower)]
    return {slip: mend for slip, mend in menders.items() if any(map(mend, few))}


def judge(
    source: str, losses: Losses, undone: Mapping[Slip, Losses], vocab_size: int, notes: list[str]
) -> Verdict:
    loss, chance = _mean(losses), log(vocab_size)
    count = min(map(len, undone.values()), default=len(losses))
    trials = [
        Trial(
            undo=str(slip),
            meaning=slip.meaning,
            loss=_mean(theirs),
            clearly_lower=_clearly_lower(theirs, losses[:count], chance),
        )
        for slip, theirs in undone.items()
    ]
    trials.sort(key=lambda trial: inf if trial.loss is None else trial.loss)
    culprit = next((trial for trial in trials if trial.clearly_lower), None)

    problem = None
    if culprit:
        problem = f"Undoing {culprit.undo} clearly lowers the loss: {culprit.meaning}."
    elif loss is None:
        problem = "The loss is NaN or infinite."
    elif loss > NEAR_CHANCE * chance:
        problem = "The loss is near that of guessing, or above it."
    return Verdict(
        ok=problem is None,
        problem=problem,
        slip=culprit.undo if culprit else None,
        source=source,
        tokens=len(losses) + 1,
        loss=loss,
        chance_loss=chance,
        trial_tokens=count + 1,
        loss_on_trial_tokens=_mean(losses[:count]),
        trials=trials,
        notes=notes,
    )


def with_padding(verdict: Verdict, losses: Losses, vocab_size: int, rows: int) -> Verdict:
    """Fail a model whose padding takes more of the probability than mean rows could.

    `losses` are those of a softmax over all `rows`.
    """
    own, loss = verdict.loss, _mean(losses)
    if own is None or (loss is not None and loss - own <= log(rows / vocab_size) + LEAST_GAIN):
        return verdict
    problem = (
        f"The {rows - vocab_size:,} rows that pad the vocabulary take probability from the real "
        f"tokens, since the framework's softmax includes them. Without them the loss is {own:.2f}."
    )
    return msgspec.structs.replace(
        verdict,
        ok=False,
        problem=" ".join(filter(None, [verdict.problem, problem])),
        loss=loss,
        harmful_padding=True,
    )


def _mean(losses: Losses) -> float | None:
    return float(losses.mean()) if isfinite(losses.sum()) else None


def _clearly_lower(theirs: Losses, ours: Losses, chance: float) -> bool:
    """Scrambling a broken model can lower its loss too, but not to that of a working one."""
    if not theirs.mean() <= NEAR_CHANCE * chance:
        return False
    if _mean(ours) is None:
        return True
    gains = ours - theirs
    noise = LEAST_STANDARD_ERRORS * gains.std() / sqrt(len(gains))
    return bool(gains.mean() > max(LEAST_GAIN, min(noise, CLEAR_SHARE * ours.mean())))
