"""`--accept` takes every name that a run can stop for, and no mistyped one."""

import ast
import gc
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
from support import cerebras, models

import weightferry
from weightferry import UsageError
from weightferry.mapping.settings import Setting
from weightferry.pipeline.accepted_names import known_names

COMMANDS = {
    "open": lambda source, out, accept: weightferry.open(source, accept=accept),
    "check": lambda source, out, accept: weightferry.check(source, accept=accept),
    "diff": lambda source, out, accept: weightferry.diff(source, source, accept=accept),
    "load": lambda source, out, accept: weightferry.load_transformers(source, accept=accept),
    "config": lambda source, out, accept: weightferry.convert_config(
        source / "config.json", accept=accept
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistyped_name_is_an_error_with_a_suggestion(saved, out, command):
    with pytest.raises(UsageError, match=r"--accept rope_scalling .*Did you mean rope_scaling"):
        COMMANDS[command](saved("llama"), out, "hidden_act,rope_scalling")
    assert not out.exists()


@pytest.mark.parametrize(
    "name", ["all", "rope", "no_such_setting", "ROPE_THETA", "norm_drift", "foo_scale"]
)
def test_other_unknown_names_are_errors(saved, name):
    with pytest.raises(UsageError, match=f"--accept {name} names no setting"):
        weightferry.open(saved("llama"), accept=name)


def test_names_that_only_other_checkpoints_need_are_harmless(saved):
    names = "hidden_act,is_causal,rank_drift,headscale,"
    assert weightferry.open(saved("llama"), accept=names).notes == []


def test_in_a_diff_one_side_can_bring_a_name_of_its_own(saved, out):
    weightferry.convert(saved("llama_square"), out, "cerebras")
    cerebras.edit_params(out, my_field=3)
    for sides in (out, saved("llama_square")), (saved("llama_square"), out):
        assert "Accepted my_field" in weightferry.diff(*sides, accept="my_field").notes[0]


def test_a_base_can_bring_a_name_of_its_own(saved, out):
    weightferry.convert(source := saved("llama_square"), out, "cerebras")
    cerebras.edit_params(out, my_scale=3)
    with pytest.raises(weightferry.RefusedError, match="--accept my_scale"):
        weightferry.open(source, base=out)
    assert "Accepted my_scale" in weightferry.open(source, base=out, accept="my_scale").notes[0]


def test_the_suggestion_includes_what_this_source_stops_for(llama):
    models.edit_config(llama, architectures=["Other"], scale_emb=12)
    with pytest.raises(UsageError, match="Did you mean scale_emb"):
        weightferry.open(llama, accept="scale_embb")


def test_every_name_that_the_source_can_object_to_is_known():
    names = set()
    for found in pkgutil.walk_packages(weightferry.__path__, "weightferry."):
        if found.name != "weightferry.__main__":
            module = import_module(found.name)
            for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
                match node:
                    case ast.Call(ast.Attribute(attr="object_to"), [ast.Constant(name), *_]):
                        names.add(name)
                    case ast.Call(ast.Attribute(attr="object_to"), [ast.Name(constant), *_]):
                        names.add(vars(module).get(constant))
    tables = (thing for thing in gc.get_objects() if Setting in type(thing).__mro__)
    names = names.union(*(table.objections() for table in tables)) - {None}
    assert len(names) > 100
    assert names - known_names() == set()
