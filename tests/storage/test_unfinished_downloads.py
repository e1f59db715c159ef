"""The zeros of an unfinished download stop a run, and those that a model has need no flag."""

import json
import random
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import save_file
from support import models, plans, samples

import weightferry
from weightferry import DamagedError, convert
from weightferry.containers import zarr
from weightferry.containers.tar import TarPath
from weightferry.storage import LocalPath

BLOCK, MIB = 4096, 1 << 20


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


def by_name(folder, tensors):
    """A model without a family, and where its data begins."""
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "next_month"}')
    save_file(tensors, file := folder / "model.safetensors")
    return file, 8 + int.from_bytes(file.read_bytes()[:8], "little")


def codes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))


@pytest.mark.parametrize("connections", [3, 8, 16])
def test_stored_gaps_between_the_segments_of_a_download_are_refused(source, out, connections):
    step = (file := source / "model.safetensors").stat().st_size // connections
    for number in range(connections - 1):
        lose(file, number * step + step // 2, (number + 1) * step, sparse=False)
    with pytest.raises(DamagedError, match="all zero"):
        convert(source, out)


@pytest.mark.parametrize("to", ["hf", "megatron", "cerebras"])
def test_a_stored_gap_that_no_sample_meets_is_found_in_the_data(source, out, to):
    lose(source / "model.safetensors", 3 * BLOCK, 7 * BLOCK, sparse=False)
    opened = weightferry.open(source)
    with pytest.raises(DamagedError, match=r"offset 12,28. are all zero.*--accept zeros"):
        convert(opened, out, to)
    assert not out.exists()
    with pytest.raises(DamagedError, match="all zero"):
        list(opened.stream())
    convert(opened, out, to, accept="zeros")


@pytest.mark.parametrize(("start", "stop"), [(100, None), (40, 80)])
def test_a_hole_in_the_blocks_of_mxfp4_is_refused(tmp_path, out, start, stop):
    tensors = {"up_blocks": codes(4, 128, 90, 16), "up_scales": codes(4, 128, 90)}
    file, _ = by_name(tmp_path / "oss", tensors)
    lose(file, start * BLOCK, stop and stop * BLOCK)
    with pytest.raises(DamagedError, match="all zero"):
        convert(file.parent, out)


def test_scales_that_end_in_a_hole_are_refused(tmp_path, out):
    file, _ = by_name(tmp_path / "oss", {"up_scales": codes(32, 512, 16)})
    lose(file, 20 * BLOCK, None)
    with pytest.raises(DamagedError, match="all zero"):
        convert(file.parent, out)


@pytest.mark.parametrize("stop", [2 * MIB, None])
def test_a_lost_piece_of_a_file_whose_rows_are_aligned_is_refused(tmp_path, out, stop):
    file, start = by_name(tmp_path / "aligned", {"matrix": codes(3072, 1024)})
    data = file.read_bytes()
    file.write_bytes(
        (BLOCK - 8).to_bytes(8, "little") + data[8:start].ljust(BLOCK - 8) + data[start:]
    )
    lose(file, MIB, stop)
    with pytest.raises(DamagedError, match="all zero"):
        convert(file.parent, out)


def test_a_shard_that_lacks_all_of_its_only_tensor_is_refused(source, out, tmp_path):
    convert(source, shards := tmp_path / "shards", max_shard_size="1kB")
    places = json.loads((shards / "model.safetensors.index.json").read_text())["weight_map"]
    lose(file := shards / places["lm_head.weight"], file.stat().st_size - 512 * 256 * 2, None)
    with pytest.raises(DamagedError, match="all zero"):
        convert(shards, out)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("pruning", ["elements", "columns", "experts"])
def test_pruned_and_padded_weights_need_no_flag(tmp_path, out, pruning, sparse):
    matrix = codes(8, 128, 90, 16) if pruning == "experts" else codes(8, 128, 2048)
    if pruning == "elements":
        matrix[torch.rand(matrix.shape) < 0.95] = 0
    elif pruning == "columns":
        matrix[..., -100:] = 0
    matrix[2:4] = matrix[:, -20:] = matrix[:, 30:45] = 0
    lora = {f"z{n}.lora_{x}": codes(64, 256) * (x == "A") for n in range(3) for x in "AB"}
    file, _ = by_name(tmp_path / "pruned", {"matrix": matrix} | lora)
    if sparse:
        store_without_zeros(file)
    convert(file.parent, out)


@pytest.fixture
def run_in_zarr(tmp_path):
    sample = samples.folders("megatron")["zarr_llama_tp2pp2_v009"]
    return shutil.copytree(sample / "checkpoint", tmp_path / "zarr")


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(
    "chunks", ["*linear_fc2.weight/0.0.0", "decoder*/[0-9]*", "embedding*/0.0", "*/[0-9]*"]
)
def test_zarr_chunks_that_end_in_zeros_are_refused(run_in_zarr, out, chunks, kept):
    for file in run_in_zarr.glob(f"iter*/{chunks}"):
        lose(file, int(kept * file.stat().st_size), None, sparse=False)
    with pytest.raises(DamagedError, match="all zero"):
        convert(run_in_zarr, out)


def test_zero_norms_padding_and_a_pruned_row_in_zarr_need_no_flag(run_in_zarr, out):
    (step,) = run_in_zarr.glob("iter*")
    for file in step.glob("*norm*/[0-9]*"):
        lose(file, 0, None)
    for folder in (*step.glob("embedding*"), *step.glob("output_layer.weight")):
        *_, before, last = sorted(folder.glob("[0-9]*"))
        lose(before, before.stat().st_size // 2, None)
        lose(last, 0, None)
    for file in step.glob("*linear_fc2.weight/[0-9]*"):
        rows = json.loads(file.with_name(".zarray").read_text())["chunks"][1]
        lose(file, -file.stat().st_size // rows, None)
    convert(run_in_zarr, out)


def test_fresh_moments_in_zarr_are_no_damage(run_in_zarr):
    (folder,) = run_in_zarr.glob("iter*/*linear_fc2.weight")
    for file in folder.glob("[0-9]*"):
        lose(file, 0, None)
    zarr.read(place := LocalPath(folder), may_be_zero=True)
    assert not place.unwritten()


def test_a_blank_zarr_chunk_inside_an_archive_is_found(run_in_zarr, tmp_path):
    (folder,) = run_in_zarr.glob("iter*/*linear_fc2.weight")
    lose(folder / "1.0.1", 0, None, sparse=False)
    with tarfile.open(tmp_path / "a.nemo", "w") as archive:
        archive.add(folder, "weight")
    zarr.read(TarPath.open(place := LocalPath(tmp_path / "a.nemo")) / "weight")
    assert place.unwritten()
