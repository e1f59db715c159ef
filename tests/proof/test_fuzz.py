"""Mutates the parts of a checkpoint that we parse. Only our own error may come of it.

FUZZ_ROUNDS=5000 makes a long run of it, and FUZZ_SEED another one.
"""

import json
import os
import pickletools
import random
import shutil
import zipfile
from itertools import pairwise

import pytest
import yaml
from support import models, samples

from weightferry import WeightferryError, convert, diff
from weightferry.formats import ENTRIES

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
SEED = os.environ.get("FUZZ_SEED", "0")
SAMPLES = {"zarr_llama_tp2pp2_v009": "megatron", "nemo1_llama_torch_dist": "nemo"}

ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 2**31, 10**30, 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "1", "../..", "\0", "\ud800", [], [[]], [None], [-1, 2**70], {}, {"a": {}}),
]
ODD_OPCODES = [
    *(
        b"N",
        b")",
        b"]",
        b"}",
        b"\x88",
        b"K\x00",
        b"K\x03",
        b"J\xff\xff\xff\xff",
        b"J\xff\xff\xff\x7f",
    ),
    *(
        b"G\x7f\xf8" + bytes(6),
        b"X\x01\0\0\0x",
        b"C\x01x",
        b"ca\nb\n",
        b"ca\nb\n)R",
        b"]Na",
        b"N\x85",
    ),
    b"\x8a\x10" + b"\x7f" * 16,
]


def mutated_bytes(data, chance):
    # Headers and directories are at the ends of a file, or follow a signature.
    marks = [0, max(0, len(data) - 200), data.find(b"PK", chance.randrange(len(data) + 1))]
    start = max(0, chance.choice([*marks, chance.randrange(len(data) + 1)]))
    at = min(len(data), start + int(chance.expovariate(1 / 100)))
    size = chance.choice([1, 1, 2, 4, 8])
    patch = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size), b"9", b"-", b""])
    return data[:at] + patch + data[at + (len(patch) or size) :]


def mutated_document(document, chance):
    places = []

    def visit(node):
        if isinstance(node, dict | list):
            for key in list(node) if isinstance(node, dict) else range(len(node)):
                places.append((node, key))
                visit(node[key])

    visit(document)
    node, key = chance.choice(places)
    if chance.random() < 0.15:
        del node[key]
    else:
        node[key] = chance.choice(ODD_VALUES)
    return document


def mutated_pickle(data, chance):
    """Still a pickle, with one value replaced by another."""
    steps = list(pickletools.genops(data))
    ends = [at for (op, _, _), (_, _, at) in pairwise(steps) if op.stack_after]
    at = chance.choice(ends)
    return data[:at] + b"0" + chance.choice(ODD_OPCODES) + data[at:]


def mutate(file, chance):
    data = file.read_bytes()
    if chance.random() < 0.3:
        file.write_bytes(mutated_bytes(data, chance))
    elif file.suffix == ".json" or file.name == ".zarray":
        file.write_text(json.dumps(mutated_document(json.loads(data), chance)))
    elif file.suffix == ".yaml":
        file.write_text(yaml.dump(mutated_document(yaml.load(data, yaml.CSafeLoader), chance)))
    elif file.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutated_document(json.loads(data[8:end]), chance)).encode()
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    elif file.name == ".metadata":
        file.write_bytes(mutated_pickle(data, chance))
    elif file.suffix == ".pt":  # repacked, or the CRC would stop every mutation
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w") as archive:
            for name, member in members.items():
                archive.writestr(name, mutated_pickle(member, chance) if ".pkl" in name else member)
    else:
        file.write_bytes(mutated_bytes(data, chance))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("small"), "llama_linear", num_hidden_layers=2)


@pytest.mark.parametrize("name", [*(entry.name for entry in ENTRIES), *SAMPLES])
def test_a_mutated_checkpoint_raises_only_our_error(small, tmp_path, name):
    folder = tmp_path / "source"
    if name in SAMPLES:
        shutil.copytree(samples.folders(SAMPLES[name])[name] / "checkpoint", folder)
    else:
        layout = {"tp": 2} if name.startswith("megatron-") else {}
        convert(small, folder, name, accept=models.accept_for(name), **layout)
    by_kind = {}
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file.stat().st_size > 2:
            by_kind.setdefault(file.name.strip("0123456789._") or "chunk", []).append(file)

    refusals = 0
    for number in range(ROUNDS):
        chance = random.Random(f"{SEED} {name} {number}")
        file = chance.choice(chance.choice(list(by_kind.values())))
        sound = file.read_bytes()
        mutate(file, chance)
        try:
            convert(folder, tmp_path / "out", chance.choice(ENTRIES).name, dry_run=True)
            diff(folder, small if name not in SAMPLES else folder, threads=1)
        except WeightferryError:
            refusals += 1
        except Exception as error:
            error.add_note(f"in round {number}, which mutated {file}")
            raise
        file.write_bytes(sound)
    assert 0 < refusals < ROUNDS
