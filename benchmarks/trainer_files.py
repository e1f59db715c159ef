"""Writes a trainer's checkpoint without training: trainer_files.py KIND MODEL FOLDER.

MODEL is a name in `SIZES`, saved on 8 ranks with its optimizer, or `many` for 1,024 ranks.
"""

import json
import math
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.models import MODELS

RANKS, MANY_RANKS = 8, 1024
# In float32, as these trainers store their weights, the first is 3 GB.
SIZES = {"3GB": MODELS["llama"] | {"num_hidden_layers": 10}, "tiny": MODELS["tiny"]}
# As many tensors as Llama 3 8B has, with one short row for each rank.
MANY_SHAPES = {f"model.layers.{number}.weight": (MANY_RANKS, 8) for number in range(291)}
MOMENTS = ("exp_avg", "exp_avg_sq")


def local_slices(shapes, ranks):
    return {name: torch.rand(shape[0] // ranks, *shape[1:]) for name, shape in shapes.items()}


def dtensors(shapes, ranks):
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
    slices = local_slices(shapes, ranks)
    return {name: DTensor.from_local(local, mesh, [Shard(0)]) for name, local in slices.items()}


def write_dcp(shapes, folder, rank, ranks):
    weights = dtensors(shapes, ranks)
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    state = {name: dict.fromkeys(MOMENTS, weight) for name, weight in weights.items()}
    dcp.save({"optimizer": {"state": state}}, checkpoint_id=folder / "optimizer_0")


def write_verl(shapes, folder, rank, ranks):
    weights = dtensors(shapes, ranks)
    state = {n: {kind: w.clone() for kind in MOMENTS} for n, w in enumerate(weights.values())}
    torch.save(weights, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
    torch.save({"state": state}, folder / f"optim_world_size_{ranks}_rank_{rank}.pt")
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": ranks}))


def write_deepspeed(shapes, folder, rank, ranks):
    (step := folder / "global_step1").mkdir(exist_ok=True)
    (folder / "latest").write_text(step.name)
    model = {
        "module": dict.fromkeys(shapes, torch.empty(0, dtype=torch.bfloat16)),
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    masters = torch.rand(sum(map(math.prod, shapes.values())) // ranks)
    state = {
        "zero_stage": 3,
        "partition_count": ranks,
        "fp32_flat_groups": [masters],
        "optimizer_state_dict": {"state": {0: {kind: masters.clone() for kind in MOMENTS}}},
    }
    name = f"zero_pp_rank_{rank}_mp_rank_00"
    torch.save(model, step / f"{name}_model_states.pt")
    torch.save({"optimizer_state_dict": state}, step / f"bf16_{name}_optim_states.pt")


WRITERS = {"dcp": write_dcp, "verl": write_verl, "deepspeed": write_deepspeed}


def on_eight_ranks(kind, settings, folder):
    config = transformers.LlamaConfig(**settings, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder / "huggingface" if kind == "verl" else folder)
    with torch.device("meta"):
        shapes = {n: t.shape for n, t in transformers.LlamaForCausalLM(config).state_dict().items()}

    def run(rank, store):
        torch.set_num_threads(1)
        torch.manual_seed(rank)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
        WRITERS[kind](shapes, folder, rank, RANKS)
        dist.barrier()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(run, (f"{scratch}/s",), RANKS, start_method="fork")


def on_many_ranks(kind, folder):
    """Only for planning: to save minutes, the ranks in the middle are links to the first."""
    (folder / "config.json").write_text('{"model_type": "unknown"}')
    if kind == "dcp":
        return write_dcp_index(folder)
    if kind == "dcp-safetensors":
        return write_sliced_safetensors(folder)
    for rank in (0, MANY_RANKS - 1):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=MANY_RANKS)
        WRITERS[kind](MANY_SHAPES, folder, rank, MANY_RANKS)
        dist.destroy_process_group()
    for file in list(folder.rglob("*rank_0[._]*")):
        for rank in range(1, MANY_RANKS - 1):
            os.link(file, file.with_name(file.name.replace("rank_0", f"rank_{rank}", 1)))
    return None


def write_sliced_safetensors(folder):
    slices = local_slices(MANY_SHAPES, MANY_RANKS)
    for rank in range(MANY_RANKS):
        offsets = json.dumps({name: {"saved_offsets": [rank, 0]} for name in slices})
        file = folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(slices, file, {"DCP_SHARDING_INFO": offsets})


def write_dcp_index(folder):
    files = [f"__{rank}_0.distcp" for rank in range(MANY_RANKS)]
    for file in files:
        torch.save(torch.rand(1, 8), folder / file)
    length, entries, places = (folder / files[0]).stat().st_size, {}, {}
    for name, shape in MANY_SHAPES.items():
        corners = [torch.Size((rank, 0)) for rank in range(MANY_RANKS)]
        chunks = [metadata.ChunkStorageMetadata(at, torch.Size((1, 8))) for at in corners]
        properties = metadata.TensorProperties(torch.float32)
        entries[name] = metadata.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for rank, corner in enumerate(corners):
            index = metadata.MetadataIndex(name, corner, rank)
            places[index] = filesystem._StorageInfo(files[rank], 0, length)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, None, places)))


if __name__ == "__main__":
    kind, model, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    folder.mkdir(parents=True)
    if model == "many":
        on_many_ranks(kind, folder)
    else:
        on_eight_ranks(kind, SIZES[model], folder)
