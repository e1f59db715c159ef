"""The writer is judged by Python's unpickler, and the reader by what Python's pickler writes."""

import argparse
import collections
import os
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from weightferry import DamagedError
from weightferry.containers.pickling import Call, Global, Instance, dumps
from weightferry.containers.unpickling import is_record, unpickle

ATOMS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**130), 2**130)
    | st.integers(0, 70_000)
    | st.floats(allow_nan=False)
    | st.text(max_size=300)
)
KEYS = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=4).map(tuple), max_leaves=6)
VALUES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=10)
        | st.lists(inner, max_size=10).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=4)
    ),
    max_leaves=20,
)


@given(VALUES)
def test_python_reads_what_we_write(value):
    assert repr(pickle.loads(dumps(value))) == repr(value)
    assert repr(unpickle(dumps(value), "file")) == repr(value)


@given(VALUES, st.integers(2, 5))
def test_we_read_what_python_writes(value, protocol):
    shared = [value, value, (value,)]
    assert repr(unpickle(pickle.dumps(shared, protocol), "file")) == repr(shared)


def test_equal_values_give_equal_bytes_whichever_objects_they_share():
    word = "layers.0"
    assert dumps([word, word]) == dumps([word, "".join(["layers", ".0"])])


def test_python_builds_the_objects_that_we_name():
    namespace = Instance(
        Global("argparse", "Namespace"), {"size": Call(Global("torch", "Size"), ((2, 3),))}
    )
    assert pickle.loads(dumps(namespace)) == argparse.Namespace(size=torch.Size([2, 3]))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_what_a_training_run_saves_is_read_as_inert_records(protocol):
    state = collections.OrderedDict(a=torch.Size([1, 2]))
    state._metadata = {"": {"version": 1}}
    saved = {
        "args": argparse.Namespace(dtype=torch.bfloat16, betas=(0.9, 0.95), long="x" * 100_000),
        "rng": [random.Random(0).getstate(), np.random.RandomState(0).get_state(), {1, 2}],
        "model": state,
    }
    found = unpickle(pickle.dumps(saved, protocol), "file")
    assert is_record(found["args"], "Namespace")
    assert found["args"].state["betas"] == (0.9, 0.95)
    assert found["rng"][0] == saved["rng"][0]
    assert found["model"] == {"a": (1, 2)}


def test_a_call_is_recorded_and_not_made(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    found = unpickle(pickle.dumps(Payload()), "file")
    assert is_record(found, "mkdir")
    assert found.arguments == (str(tmp_path / "ran"),)
    assert not (tmp_path / "ran").exists()


SIZE = b"ctorch\nSize\nq\x00"
PAST_LIMITS = {
    "memo index": (b"Nr\xff\xff\xff\x7f", "memo index"),
    "memo index as text": (b"Np2147483647\n", "no opcode"),
    "length": (b"\x8e" + (2**60).to_bytes(8, "little"), "truncated"),
    "frame": (b"\x95" + (2**60).to_bytes(8, "little"), "not a valid pickle"),
    "deep key": (b"})" + b"\x85" * 1_000_000 + b"Ns", "nests deeper"),
    "deep key by marks": (b"}" + b"(" * 100_000 + b"t" * 100_000 + b"Ns", "nests deeper"),
    "deep key by the memo": (b"})" + b"q\x010h\x01\x85" * 100_000 + b"Ns", "nests deeper"),
    "deep key by calls": (
        SIZE + b"})q\x010" + b"h\x00]h\x01a\x85Rq\x010" * 100_000 + b"h\x01Ns",
        "nests deeper",
    ),
    "deep list": (b"]" * 200_000 + b"a" * 199_999, "nests deeper"),
    "doubling key": (b"})" + b"2\x86" * 60 + b"Ns", "20,000 values"),
    "copied list": (SIZE + b"](" + b"N" * 1000 + b"e\x85R", "64 axes"),
    "copied arguments": (b"ca\nb\n(" + b"N" * 1000 + b"tR", "64 arguments"),
    "classes": (b"".join(b"ca\nb%d\n0" % i for i in range(10_100)), "10,000 classes"),
    "extension": (b"\x82\x01", "no opcode"),
}


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_a_pickle_past_a_limit_is_refused(case):
    body, complaint = PAST_LIMITS[case]
    with pytest.raises(DamagedError, match=f"the-file.*{complaint}"):
        unpickle(b"\x80\x04" + body + b".", "the-file")


def test_a_deep_list_that_no_pickler_would_write_so_is_harmless():
    found = unpickle(b"\x80\x02" + b"]" * 200_000 + b"aN0" * 199_999 + b".", "file")
    assert len(found) == 1
    del found  # frees them without recursing
