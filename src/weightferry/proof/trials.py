"""Which slips `check` tries to undo, and on how many tokens."""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite, log

from weightferry.model import Model
from weightferry.model.blocks.towers import Tower
from weightferry.proof import slips
from weightferry.proof.layerwise import TokenLosses, Variant, unchanged
from weightferry.proof.slips import Slip
from weightferry.proof.undoings import Mender
from weightferry.proof.verdict import NEAR_CHANCE, Losses, noise

TRIAL_TOKENS = 128  # a slip is named by the loss on this many
SCREEN_TOKENS = 16  # in a large model, most slips are ruled out on this many
ROPE_SCREEN_TOKENS = 64  # a slip in RoPE shows only over a distance
MOST_RETRIED = 3
LARGE = 250_000_000  # parameters. A smaller model has all its trials in full within seconds.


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


def run_trials(
    run: Callable[[Sequence[Variant]], list[TokenLosses]],
    model: Model,
    menders: Mapping[Slip, Mender],
    tokens: int,
    vocab_size: int,
) -> tuple[TokenLosses, dict[Slip, Losses]]:
    """The losses of the model as it is, and with each slip undone that was not ruled out.

    `run` makes one pass over the weights. A second is made only if a screened slip is promising.
    """
    full = min(tokens, TRIAL_TOKENS)
    is_large = sum(tensor.size for tensor in model.weights.values()) > LARGE
    variants = {}
    for slip, mend in menders.items():
        few = ROPE_SCREEN_TOKENS if slip.name.startswith("rope") else SCREEN_TOKENS
        is_screened = is_large and few < full
        variants[slip] = Variant(mend, few if is_screened else full, approximate=is_screened)
    as_it_is, *others = run([Variant(unchanged, tokens), *variants.values()])
    undone = {slip: other.of_model for slip, other in zip(menders, others, strict=True)}
    retried = []
    for few in (SCREEN_TOKENS, ROPE_SCREEN_TOKENS):  # only losses on the same tokens compare
        alike = [slip for slip, v in variants.items() if v.approximate and v.tokens == few]
        screened = {slip: undone.pop(slip) for slip in alike}
        retried += promising(as_it_is.of_model, screened, vocab_size)
    if retried:
        others = run([Variant(menders[slip], full) for slip in retried])
        undone |= {slip: other.of_model for slip, other in zip(retried, others, strict=True)}
    return as_it_is, undone


def promising(losses: Losses, screened: Mapping[Slip, Losses], vocab_size: int) -> list[Slip]:
    """The screened slips that deserve a trial, given their losses on the first few tokens.

    A slip is out if it is clearly worse than the best variant, or than a working model can be.
    """
    finite = {slip: theirs for slip, theirs in screened.items() if isfinite(theirs.sum())}
    if not finite:
        return []
    ranked = sorted(finite, key=lambda slip: finite[slip].mean())
    best = finite[ranked[0]]
    rivals = [best, NEAR_CHANCE * log(vocab_size)]
    if isfinite(losses.sum()):
        rivals.append(losses[: len(best)])

    def is_out(theirs: Losses) -> bool:
        return any((theirs - rival).mean() > noise(theirs - rival) for rival in rivals)

    return [slip for slip in ranked if not is_out(finite[slip])][:MOST_RETRIED]
