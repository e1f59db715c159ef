"""What the losses of a model, and of the model with each slip undone, say about it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf, isfinite, log, sqrt
from typing import Any

import msgspec
from numpy.typing import NDArray

from weightferry.proof.slips import Slip

Losses = NDArray[Any]  # one for each predicted token

NEAR_CHANCE = 0.8  # of the loss of guessing. Knowing only how common each token is gives 0.65.
LEAST_GAIN = 0.05  # in nats
LEAST_STANDARD_ERRORS = 3.0
CLEAR_SHARE = 0.25  # of the loss: such a gain counts even on a short text, where the noise is large
MOST_REPEATED = 0.25  # the share of a text that one pair of neighbouring tokens may make up


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """The model with one slip undone."""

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
    ruled_out: list[str] = []  # slips that got no trial, as the first few tokens sufficed


def judge(
    source: str,
    ids: Sequence[int],
    losses: Losses,
    undone: Mapping[Slip, Losses],
    ruled_out: Sequence[Slip],
    vocab_size: int,
    notes: list[str],
) -> Verdict:
    loss, chance = _mean(losses), log(vocab_size)
    count = min(map(len, undone.values()), default=len(losses))
    repetitive = _is_repetitive(ids) or _is_repetitive(ids[: count + 1])
    trials = [
        Trial(
            undo=str(slip),
            meaning=slip.meaning,
            loss=_mean(theirs),
            clearly_lower=not repetitive and _clearly_lower(theirs, losses[:count], chance),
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
    elif repetitive:
        problem = "The text is mostly the same few tokens, so a low loss on it may be luck."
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
        ruled_out=list(map(str, ruled_out)),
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
    return bool(gains.mean() > max(LEAST_GAIN, min(noise(gains), CLEAR_SHARE * ours.mean())))


def noise(differences: Losses) -> float:
    """How far their mean can be from zero by chance."""
    return float(LEAST_STANDARD_ERRORS * differences.std() / sqrt(len(differences)))


def _is_repetitive(ids: Sequence[int]) -> bool:
    """Such a text asks the same question again and again, which random weights may get right.

    It is what a tokenizer gives that knows none of the words.
    """
    return max(Counter(pairwise(ids)).values()) > MOST_REPEATED * (len(ids) - 1)
