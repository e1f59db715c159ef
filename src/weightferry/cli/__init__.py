"""The command line. It only parses and prints."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn, cast

import click

from weightferry.cli.output import fail, fail_usage
from weightferry.errors import Preempted, WeightferryError, suggestion
from weightferry.version import __version__

_COMMANDS = ("convert", "inspect", "diff", "check", "formats")


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return cast(click.Command, import_module(f"{__name__}.{cmd_name}").command)
        from weightferry.cli import model_zoo

        if cmd_name not in model_zoo.COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, _COMMANDS)}")
        return model_zoo.COMMANDS.get(cmd_name)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="weightferry")
def weightferry() -> None:
    """Convert LLM checkpoints between frameworks, without torch or a GPU, in constant memory.

    The exit code is 0 on success, 1 if diff or check finds a fault, and 2 on an error. Each command
    has its own --help.
    """


def _stop(number: int, _frame: object) -> None:
    """Stop the job, unless it is already stopping: a second signal must not cut the cleanup short.

    People press Ctrl-C twice, and a scheduler may send SIGTERM more than once.
    """
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | Preempted):
        error = error.__context__
    if not error:
        raise KeyboardInterrupt if number == signal.SIGINT else Preempted


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, _stop)
    gc.set_threshold(100_000)  # a plan is millions of objects, and none of them is garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we bring our own; NumPy's would only spin
    try:
        sys.exit(weightferry.main(prog_name="weightferry", standalone_mode=False))
    except click.ClickException as error:
        fail_usage(error)
    except WeightferryError as error:
        fail(str(error), type(error).__name__, error.commands)
    except Preempted:
        fail("Stopped. Run the same command again to carry on.", "Interrupted")
    except (click.Abort, KeyboardInterrupt):
        fail("Interrupted. Nothing is left half written.", "Interrupted")
    except MemoryError:
        fail("Out of memory. Give the process more memory, or lower --max-memory.", "MemoryError")
    except OSError as error:
        fail(str(error), "StorageError")
    except Exception as error:  # Python would exit with 1, which says that models differ
        if sys.flags.dev_mode:
            raise
        fail(
            f"Unexpected {error!r}. Please report it, with the output under PYTHONDEVMODE=1.",
            "InternalError",
        )
    finally:  # the outcome is told, and a late signal would only add a traceback to it
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # spares the exit its last search for garbage, a tenth of a short run
