"""Decides how many stored embedding rows are real. A row that may be real is never cut."""

from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.run import Padding
from weightferry.side_files.tokenizer import Tokenizer


def true_size(
    model: Model,
    padding: Padding | None,
    findings: Findings,
    *,
    asked: int | None,
    written: int | None,
    base: int | None,
    tokenizer_is_new: bool,
) -> int:
    """The size of the vocabulary without its padding.

    `asked` comes from `--vocab-size`, `written` from weightferry.json, and `base` from `--base`.
    """
    stored: int = model.architecture.vocab_size
    unpadded = padding is None or (padding.exact and padding.at_least == stored)
    settled = written or (stored if unpadded else None)
    if settled and asked is None and not tokenizer_is_new and (not base or settled == stored):
        return settled  # without parsing a tokenizer of 30 MB

    padding = padding or Padding(multiples=())
    tokens = Tokenizer(model.files).size or 0
    if tokens > stored and tokenizer_is_new:
        findings.object_to(
            "vocab_size",
            f"The tokenizer has {tokens:,} tokens, but the embedding only {stored:,} rows.",
        )
    if asked is not None:
        _check_asked(asked, stored, tokens, padding, findings)
        return asked

    floor: int = max(
        tokens and tokens + padding.extra_ids, padding.at_least, base or 0, settled or 0
    )
    certain = tokens or base or settled or padding.exact
    if (settled and floor <= stored) or (certain and padding.explains(floor, stored)):
        if floor < stored:
            findings.note(
                f"Removed the vocabulary's padding, which leaves {floor:,} of its {stored:,} rows.",
                about="vocab_size",
            )
        return floor
    findings.warn(
        f"Kept all {stored:,} vocabulary rows. Some may be padding, but "
        + (
            f"a vocabulary of {floor:,} would not have been padded to that size"
            if certain
            else "nothing records the true size"
        )
        + (". To cut them, pass --vocab-size N, or let --tokenizer or --base supply the size.")
    )
    return stored


def _check_asked(
    asked: int, stored: int, tokens: int, padding: Padding, findings: Findings
) -> None:
    if not isinstance(asked, int) or not 0 < asked <= stored:
        raise UsageError(
            f"--vocab-size {asked} must be between 1 and the {stored:,} rows that are stored."
        )
    if asked < tokens:
        reason = f"would cut real rows: the tokenizer has {tokens:,} tokens"
    elif not padding.explains(asked, stored):
        reason = f"does not pad to the {stored:,} rows that are stored, so it may cut real ones"
    else:
        if asked < padding.at_least:
            findings.warn(
                f"Cut the vocabulary to {asked:,} rows as asked, although the run used "
                f"{padding.at_least:,} token ids."
            )
        return
    findings.object_to("vocab_size", f"--vocab-size {asked} {reason}.")
