"""An output shares the blocks of its source where the file system can, and has the same bytes."""

import json
import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from weightferry import DamagedError, convert, diff
from weightferry.containers import dcp
from weightferry.dialects.hf import config
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.storage import disk
from weightferry.tensors import DType, Zeros

CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


def save(folder):
    """55 MB of random float16."""
    architecture = config.read(CONFIG, "the test's model")[1]
    hollow = {w: Zeros(shape, DType.float16) for w, shape in architecture.shapes().items()}
    tensors = HuggingFace().write(Model(architecture, hollow), Findings()).tensors
    random = np.random.default_rng(0)
    arrays = {name: random.random(t.shape, np.float32).astype("f2") for name, t in tensors.items()}
    folder.mkdir()
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    place = tmp_path_factory.mktemp("xfs")
    (mount := place / "mount").mkdir()
    with (image := place / "image").open("wb") as file:
        file.truncate(400 << 20)
    try:
        for command in (["mkfs.xfs", "-q", image], ["mount", "-o", "loop", image, mount]):
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot mount XFS here")
    yield save(mount / "source").parent
    subprocess.run(["umount", mount], check=True)
    image.unlink()


def free_bytes(mount):
    os.sync()
    return shutil.disk_usage(mount).free


# In safetensors, nothing can fill the gap after a norm of half a block.
@pytest.mark.parametrize(
    ("to", "share"), [("megatron", 0.9), ("nemo", 0.9), ("hf", 0.8), ("cs-2.10", 0.85)]
)
def test_on_xfs_the_output_takes_little_space_and_has_the_same_bytes(to, share, xfs, out):
    planned = convert(xfs / "source", xfs / to, to, dry_run=True)
    before = free_bytes(xfs)
    report = convert(xfs / "source", xfs / to, to, verify=True)
    assert planned.shared_bytes == report.shared_bytes > share * report.bytes
    assert before - free_bytes(xfs) < (1 - share) * report.bytes
    assert convert(xfs / "source", out, to).shared_bytes == 0  # on another file system
    assert contents(out) == contents(xfs / to)
    assert diff(xfs / "source", xfs / to).same


# Ranks divide two matrices of each layer by columns, and those are no runs of the source.
@pytest.mark.parametrize(
    ("origin", "to", "options", "share"),
    [
        ("hf", "megatron-torch", {}, 0.85),
        ("hf", "megatron-torch", {"tp": 2, "pp": 2}, 0.65),
        ("megatron", "nemo", {}, 0.9),
        ("cs-2.3", "megatron", {}, 0.8),
        ("cs-2.3", "cs-2.10", {}, 0.85),
        ("nemo", "megatron-torch", {"pp": 2}, 0.85),
        ("megatron-torch", "megatron", {}, 0.85),
        ("megatron", "hf", {}, 0.8),
    ],
)
def test_other_formats_share_too(origin, to, options, share, xfs, out):
    convert(xfs / "source", source := xfs / "origin", origin, overwrite=True)
    before = free_bytes(xfs)
    report = convert(source, xfs / "shared", to, verify=True, **options)
    assert report.shared_bytes > share * report.bytes
    assert before - free_bytes(xfs) < (1 - share) * report.bytes
    convert(source, out, to, **options)
    assert contents(out) == contents(xfs / "shared")
    shutil.rmtree(xfs / "shared")


def test_a_wrong_guess_at_a_chunk_shares_no_wrong_bytes(xfs, monkeypatch):
    convert(xfs / "source", source := xfs / "origin", "megatron", overwrite=True)
    real = dcp._Chunk._likely_data_start
    monkeypatch.setattr(dcp._Chunk, "_likely_data_start", lambda chunk: real(chunk) + 4096)
    convert(source, xfs / "guessed", "nemo")
    assert diff(xfs / "source", xfs / "guessed").same
    shutil.rmtree(xfs / "guessed")


def test_torch_maps_a_rank_file_whose_tensors_lie_as_in_their_source(out):
    torch = pytest.importorskip("torch")
    convert(source := save(out.parent / "source"), out, "megatron-torch")
    (file,) = out.rglob("*.pt")
    assert zipfile.ZipFile(file).testzip() is None
    expected = load_file(source / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    for mmap in (False, True):
        loaded = torch.load(file, mmap=mmap, weights_only=False)["model"]
        assert np.array_equal(loaded["decoder.layers.1.mlp.linear_fc2.weight"].numpy(), expected)


def test_it_fits_a_disk_that_has_no_room_for_a_copy(xfs):
    with (filler := xfs / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, free_bytes(xfs) - (20 << 20))
    try:
        assert convert(xfs / "source", xfs / "tight", "megatron", verify=True).bytes > 50e6
        assert convert(
            xfs / "source", xfs / "cast", dtype="bfloat16", dry_run=True
        ).missing_disk_bytes
    finally:
        filler.unlink()


def test_a_later_change_of_the_source_does_not_reach_the_output(xfs):
    source = shutil.copytree(xfs / "source", xfs / "copy")
    convert(source, xfs / "kept", "megatron")
    with (source / "model.safetensors").open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(8 << 20))
    assert diff(xfs / "source", xfs / "kept").same
    shutil.rmtree(source)


def test_a_clone_that_fails_is_written_instead(xfs, monkeypatch):
    real, calls = disk.clone, iter(range(1 << 20))
    monkeypatch.setattr(disk, "clone", lambda *a: (next(calls) % 4 != 3) and real(*a))
    convert(xfs / "source", xfs / "partly", "megatron")
    assert diff(xfs / "source", xfs / "partly").same
    shutil.rmtree(xfs / "partly")


def test_a_source_that_changes_between_reading_and_cloning_stops_the_run(xfs, monkeypatch):
    source, real = shutil.copytree(xfs / "source", xfs / "changing"), disk.clone

    def clone(origin, source_offset, *rest):
        if source_offset:
            os.utime(source / "model.safetensors", ns=(0, 0))
        return real(origin, source_offset, *rest)

    monkeypatch.setattr(disk, "clone", clone)
    with pytest.raises(DamagedError, match="changed while"):
        convert(source, xfs / "never", "megatron")
    assert not (xfs / "never").exists()
