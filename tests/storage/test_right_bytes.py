"""The bytes that are read are those of the model that the user means."""

import gzip
import os
import random
import shutil
import subprocess

import pytest
import torch
from support import models, plans, samples, stopping

import weightferry
from weightferry import DamagedError, convert

BLOCK = 4096


@pytest.fixture
def source(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 512}
    return plans.save_llama(tmp_path / "source", num_hidden_layers=2, **sizes)


def store_without_zeros(file):
    """As `cp --sparse=always` does, and a file system that compresses."""
    data = file.read_bytes()
    file.unlink()
    with file.open("wb") as out:
        for start in range(0, len(data), BLOCK):
            if (block := data[start : start + BLOCK]).strip(b"\0"):
                out.seek(start)
                out.write(block)
        out.truncate(len(data))


def lose(file, start, stop, *, sparse=True):
    data = bytearray(file.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    file.write_bytes(data)
    if sparse:
        store_without_zeros(file)


def test_two_dots_after_a_link_lead_where_the_system_says(tmp_path, llama, out):
    shutil.copytree(llama, meant := tmp_path / "far/llama")
    models.edit_weights(meant, {"model.norm.weight": torch.full([48], 7.0).bfloat16()})
    (tmp_path / "far/deep").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "far/deep")
    convert(tmp_path / "link/../llama", tmp_path / "link/../out")
    models.assert_same_weights(meant, tmp_path / "far/out")
    with pytest.raises(weightferry.UsageError, match="does not exist"):
        convert(tmp_path / "absent/../llama", out)


@pytest.mark.parametrize("how", ["in place", "by a rename"])
def test_a_source_rewritten_with_the_same_size_and_mtime_is_refused(source, out, how):
    file = source / "model.safetensors"
    before, data = file.stat(), file.read_bytes()

    def rewrite(done, total):
        new = file if how == "in place" else file.with_name("new")
        new.write_bytes(data[:-2] + b"\1\1")
        os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
        new.rename(file)

    with pytest.raises(DamagedError, match="changed while it was being read"):
        convert(source, out, progress=rewrite)
    assert not out.exists()


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_download_that_stopped_anywhere_is_refused(source, out, seed, sparse):
    size = (file := source / "model.safetensors").stat().st_size
    lose(file, random.Random(seed).randrange(size // 10, size - 2 * BLOCK), size, sparse=sparse)
    with pytest.raises(DamagedError, match=r"model.safetensors.*all zero.*Download it again"):
        convert(source, out, verify=True)
    assert not out.exists()


@pytest.mark.parametrize("to", ["hf", "cerebras"])
def test_a_piece_that_one_of_several_connections_lost_is_refused(source, out, tmp_path, to):
    convert(source, tmp_path / "download", to)
    file = max((tmp_path / "download").iterdir(), key=lambda path: path.stat().st_size)
    lose(file, 20 * BLOCK, 24 * BLOCK)
    with pytest.raises(DamagedError, match="all zero"):
        convert(tmp_path / "download", out)


def test_a_shard_with_only_its_header_is_refused_and_the_advice_works(source, out, tmp_path):
    convert(source, shards := tmp_path / "shards", max_shard_size="1MB")
    file = sorted(shards.glob("*.safetensors"))[1]
    lose(file, 8 + int.from_bytes(file.read_bytes()[:8], "little"), None)
    with pytest.raises(DamagedError, match="pass --accept zeros"):
        convert(shards, out)
    assert "would stop" in str(convert(shards, out, dry_run=True).notes)
    convert(shards, out, accept=["zeros"])
    models.assert_same_weights(shards, out)


@pytest.mark.parametrize("to", ["hf", "cerebras", "megatron"])
def test_a_sparse_copy_of_a_model_with_real_zeros_needs_no_flag(source, out, tmp_path, to):
    weights = models.weights(source)
    for name, tensor in weights.items():
        if "layers.1.mlp" in name or name.endswith("0.self_attn.o_proj.weight"):
            tensor.zero_()
    weights["lm_head.weight"][-100:] = 0  # padding
    weights["model.embed_tokens.weight"][33:301] = 0  # tokens that were never trained
    models.edit_weights(source, weights)
    convert(source, copy := tmp_path / "copy", to)
    file = max(copy.rglob("*"), key=lambda path: path.stat().st_size)
    store_without_zeros(file)
    assert 512 * file.stat().st_blocks < file.stat().st_size
    convert(copy, out)
    models.assert_same_weights(source, out)


def test_a_killed_run_leaves_no_unpacked_archive(tmp_path, out):
    folders = samples.folders("nemo").values()
    archive = next(file for folder in folders for file in folder.rglob("*.nemo"))
    data = archive.read_bytes()
    (packed := tmp_path / "a.nemo").write_bytes(
        data if data[:2] == b"\x1f\x8b" else gzip.compress(data, 1)
    )
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    killed = stopping.run("SIGKILL", 3, "convert", packed, out, env=environment)
    assert killed.returncode < 0
    assert not os.listdir(temporary)
    subprocess.run(stopping.command("SIGKILL", 0, "convert", packed, out), check=True)
    assert weightferry.diff(archive, out).same
