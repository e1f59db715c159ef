"""`weightferry check`."""

import os
import time
from typing import IO, TYPE_CHECKING, Any

import click

from weightferry import UsageError, check
from weightferry.api.check import TOKENS
from weightferry.cli.options import Sectioned, json_option, source_options
from weightferry.cli.output import say, say_heading, say_json, say_list, say_table
from weightferry.units import MIB

if TYPE_CHECKING:
    from weightferry.proof.verdict import Verdict

_SECONDS_BETWEEN_LINES = 10


@click.command("check", cls=Sectioned)
@click.argument("source", metavar="SRC")
@click.option(
    "--text",
    type=click.File(encoding="utf-8-sig"),
    metavar="FILE",
    help="A UTF-8 text of the kind that the model was trained on.  "
    "[default: a built-in English text]",
)
@click.option(
    "--tokens", default=TOKENS, show_default=True, metavar="N", help="Use at most N of its tokens."
)
@click.option(
    "--slips/--no-slips",
    default=True,
    help="Also test for the known mistakes of converters, such as swapped gate and up "
    "matrices.  [default: on]",
)
@source_options
@json_option
def command(source: str, text: IO[str] | None, as_json: bool, **options: Any) -> None:
    """Tell whether SRC is a working model, by its loss on a text. Exit 1 if it is not.

    It fails if the loss is NaN or close to that of random guessing, or if undoing a known
    conversion mistake clearly lowers it. Only one layer is in memory at a time.

    It needs torch and transformers: pip install 'weightferry[check]'
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    verdict = check(source, text=_read(text) if text else None, progress=_Progress(), **options)
    if as_json:
        say_json(verdict)
    else:
        _print(verdict)
    click.get_current_context().exit(0 if verdict.ok else 1)


def _read(file: IO[str]) -> str:
    try:
        return file.read(MIB)  # far more than any number of tokens that is used
    except UnicodeError:
        raise UsageError(f"--text {file.name} is not UTF-8. Save it as UTF-8.") from None


class _Progress:
    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if 0 < done < total and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"Layer {done} of {total - 1}", err=True)


def _print(verdict: "Verdict") -> None:
    if verdict.ok:
        say_heading("The model works.", "good")
    else:
        say_heading(f"Failed. {verdict.problem}", "bad")
        say(_way_out(verdict))
    say_heading(
        f"Its loss is {_shown(verdict.loss)} on {verdict.tokens:,} tokens. "
        f"Random guessing would give {verdict.chance_loss:.2f}.",
        "plain",
    )
    if verdict.trials:
        say_heading(
            f"The lowest losses on the first {verdict.trial_tokens} tokens, with each of "
            f"{len(verdict.trials)} known conversion mistakes undone:"
        )
        lowest = [(f"--undo {trial.undo}", _shown(trial.loss)) for trial in verdict.trials[:3]]
        say_table([("the model as it is", _shown(verdict.loss_on_trial_tokens)), *lowest], "  ")
    if verdict.ruled_out:
        count = len(verdict.ruled_out)
        say(f"The first few tokens were enough to rule out {count} known mistakes.")
    say_list("Notes", verdict.notes)


def _way_out(verdict: "Verdict") -> str:
    if verdict.slip:
        return f"To mend it, convert with --undo {verdict.slip}"
    if verdict.harmful_padding:
        return "To mend it, convert the checkpoint to the same format again, which pads it anew."
    return (
        "Make sure that the tokenizer is the model's own, and that the text is of a kind that it "
        "was trained on. If you have the original model, `weightferry diff` shows what differs."
    )


def _shown(loss: float | None) -> str:
    return "NaN or infinite" if loss is None else f"{loss:.2f}"
