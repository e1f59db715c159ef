"""Advice that names a flag works when it is followed to the letter, and all of it is followed."""

import inspect
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from advice import following, messages
from advice.inputs import Inputs

_MODULES = [
    import_module(f"advice.{file.stem}") for file in Path(__file__).parent.glob("cases*.py")
]
CASES = {
    name: function
    for module in sorted(_MODULES, key=lambda module: module.__name__)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}

# The texts that no case prints, by a part of each, with the reason.
_REMARK = "It is a remark in the output of a command that succeeded."
EXEMPT = {
    "Examples:": "It is the help.",
    "Give one source and one destination": "It shows the form of the command.",
    "has no place for the scales of --dtype fp8": "It names the flag that it complains of.",
    "does not apply to --to": "It names the flags that it complains of.",
    "(to restore: --base)": _REMARK,
    "which --json lists": _REMARK,
    "is taken here too": _REMARK,
    "For such a release, convert with --to megatron": _REMARK,
    "leave --transformer-impl out": _REMARK,
    "unless weightferry.json or --base has them": _REMARK,
    "--to megatron --training-state": _REMARK,
    "To mend it, convert": "test_diff.py and test_check.py follow --undo.",
    " --atol 1e-4": "test_diff.py follows the tolerances that diff prints.",
    " --atol 3e-8": "test_diff.py follows the tolerances that diff prints.",
    "merge the adapter into its base model": "test_post_norms_judged.py follows it.",
    "peft refuses to load": "It takes an adapter that Megatron-Bridge has trained.",
    "Out of memory": "It takes a process that has run out of memory.",
    "--max-memory must be": "It takes a checkpoint whose plan needs more than 100 MiB.",
    "Cannot use Ray": "It takes a cluster.",
    "Upgrade it, or correct the config": "It passes on an error of transformers, whatever that is.",
}


def _prepared(name, folder):
    """In a folder with a space, so that a path which is not quoted fails."""
    (folder := folder / name / "my models").mkdir(parents=True)
    return CASES[name](Inputs(folder))


@pytest.mark.parametrize("name", CASES)
def test_each_way_out_works(name, tmp_path):
    case = _prepared(name, tmp_path)
    message = case.message()
    ways = following.ways_out(message, case, case.instead or case.command)
    assert ways, f"no advice was found in: {message}"
    case.first()
    shutil.copytree(tmp_path / name, untouched := tmp_path / "untouched")
    for command in ways:
        further = following.follow(command, case)
        assert message not in further, f"{command} gives the same refusal: {message}"
        shutil.rmtree(tmp_path / name)
        shutil.copytree(untouched, tmp_path / name)


def test_every_message_that_names_a_flag_has_a_case(tmp_path):
    printed = [_prepared(name, tmp_path).message() for name in CASES]
    unreached = [m for m in messages.naming_a_flag() if not any(map(m.is_in, printed))]
    lacking = [m for m in unreached if not any(part in m.text for part in EXEMPT)]
    assert not lacking, "Add a case to a cases*.py for:\n" + "\n".join(map(" ".join, lacking))
    assert [part for part in EXEMPT if not any(part in m.text for m in unreached)] == []
