"""Times each command and call on a tiny model against importing NumPy."""

import sys

from benchmarks.conversions import WEIGHTFERRY, original
from benchmarks.measuring import measure, median

TITLES = "Command", "`import numpy` (s)", "Ours (s)", "Ratio"


def _python(call):
    return sys.executable, "-c", f"import sys, weightferry; weightferry.{call}"


def rows(folder):
    tiny, out, back = original("tiny", folder), folder / "out", folder / "back"
    convert = WEIGHTFERRY, "convert", "--overwrite"
    commands = {
        "`convert` to `cerebras`": (*convert, tiny, out, "--to=cerebras"),
        "`convert` to `nemo`": (*convert, tiny, out, "--to=nemo"),
        "`convert` to `megatron`": (*convert, tiny, out, "--to=megatron"),
        "`inspect`, hf": (WEIGHTFERRY, "inspect", tiny),
        "`inspect`, megatron": (WEIGHTFERRY, "inspect", out),
        "`diff`": (WEIGHTFERRY, "diff", tiny, out),
        "`weightferry.open`": (*_python("open(sys.argv[1]).weights"), out),
        "`weightferry.convert`": (*_python("convert(*sys.argv[1:], overwrite=True)"), out, back),
    }
    for title, command in commands.items():
        pairs = [
            (measure(sys.executable, "-c", "import numpy"), measure(*command)) for _ in range(11)
        ]
        numpy, ours = (median(runs).seconds for runs in zip(*pairs, strict=True))
        yield title, f"{numpy:.2f}", f"{ours:.2f}", f"{ours / numpy:.1f}"
