"""torch_dist and zarr: tensors in chunks. torch.distributed.checkpoint is the judge."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from support import files

from weightferry import DamagedError
from weightferry.containers import dcp, zarr
from weightferry.storage import locate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = torch.arange(48.0).reshape(6, 8).bfloat16()


def write_in_chunks(folder, boxes=((0, 2, 0, 8), (2, 6, 0, 3), (2, 6, 3, 8))):
    pieces = [
        dcp.Piece("w", (6, 8), (top, left), files.InMemory(WHOLE[top:bottom, left:right]))
        for top, bottom, left, right in boxes
    ]
    return files.write(dcp.lay_out("", pieces, {"note": [None, 3]}, most_file_bytes=500), folder)


def read(folder, key="w"):
    return {key: dcp.DistributedCheckpoint(locate(folder)).tensor(key)}


def test_torch_loads_what_we_write(out):
    state = {"w": torch.zeros_like(WHOLE), "note": None}
    planner = torch_dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    torch_dcp.load(state, checkpoint_id=write_in_chunks(out), planner=planner)
    assert len(list(out.glob("*.distcp"))) > 1
    assert torch.equal(state["w"], WHOLE)
    assert state["note"] == [None, 3]
    files.assert_equal(read(out), {"w": WHOLE})


def test_we_read_what_torch_saves(out):
    tensors = files.of_every_dtype() | {"transposed": WHOLE.T}
    torch_dcp.save(tensors | {"step": 7}, checkpoint_id=out)
    checkpoint = dcp.DistributedCheckpoint(locate(out))
    found = {key: checkpoint.tensor(key) for key in checkpoint.keys if checkpoint.is_tensor(key)}
    files.assert_equal(found, tensors)
    assert checkpoint.object("step") == 7


@pytest.mark.parametrize(
    ("boxes", "complaint"),
    [
        ([(0, 2, 0, 8), (3, 6, 0, 8)], r"no chunk covers \[2:3, 0:8\]"),
        ([(0, 4, 0, 8), (3, 6, 0, 8)], "chunks overlap"),
        ([(0, 6, 0, 8), (0, 6, 0, 8)], "chunks overlap"),
    ],
)
def test_chunks_must_cover_their_tensor_exactly_once(out, boxes, complaint):
    with pytest.raises(DamagedError, match=rf"\.metadata: in w, {complaint}"):
        read(write_in_chunks(out, boxes))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"relative_path": "../secret"}, "outside the checkpoint"),
        ({"relative_path": "/secret"}, "outside the checkpoint"),
        ({"length": 10**9}, "truncated"),
        ({"offset": -64}, "not a whole number"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "compressed"),
    ],
)
def test_an_index_with_a_false_place_is_refused(out, change, complaint):
    index = write_in_chunks(out) / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    for key, place in metadata.storage_data.items():
        metadata.storage_data[key] = dataclasses.replace(place, **change)
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(DamagedError, match=complaint):
        read(out)


def test_a_chunk_that_is_not_what_the_index_says_is_refused(out):
    index = write_in_chunks(out) / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.state_dict_metadata["w"].properties.dtype = torch.float16
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(DamagedError, match=r"a chunk of w is bfloat16 .* says float16"):
        read(out)["w"].read()


@pytest.fixture
def array(tmp_path):
    """As the zarr v2 specification has it: the chunks at the edge are stored at full size."""
    header = {"shape": [6, 8], "chunks": [4, 5], "dtype": "<f4", "order": "C", "compressor": None}
    (tmp_path / ".zarray").write_text(json.dumps(header))
    padded = np.pad(WHOLE.float().numpy(), [(0, 2), (0, 2)])
    for row, column in np.ndindex(2, 2):
        padded[4 * row :, 5 * column :][:4, :5].tofile(tmp_path / f"{row}.{column}")
    return tmp_path


def test_zarr_chunks_are_joined(array):
    files.assert_equal({"w": zarr.read(locate(array))}, {"w": WHOLE.float()})


@pytest.mark.parametrize("size", [None, 0, 79, 160])
def test_a_zarr_chunk_that_is_missing_or_of_another_size_is_refused(array, size):
    (array / "1.0").unlink()
    if size is not None:
        (array / "1.0").write_bytes(bytes(size))
    with pytest.raises(DamagedError, match=r"1\.0: "):
        zarr.read(locate(array))


@pytest.mark.parametrize(
    "change",
    [{"compressor": {"id": "zstd"}}, {"order": "F"}, {"dtype": ">f4"}, {"shape": [10**12, 8]}],
)
def test_a_zarr_array_that_megatron_would_not_write_is_refused(array, change):
    header = array / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    with pytest.raises(DamagedError, match=array.name):
        zarr.read(locate(array))
