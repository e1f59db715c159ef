"""Plans over random arrays, for tests of the engine that need no model."""

import json
import zlib

import numpy as np

from weightferry import engine
from weightferry.plan import Plan
from weightferry.storage import LocalPath
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import DType, Region, Stored


class Counted(LocalPath):
    """Notes the size of each read."""

    def __init__(self, path, files_used=None):
        super().__init__(path, files_used)
        self.reads = []

    def read_scattered(self, pieces):
        pieces = list(pieces)
        self.reads += [len(buffer) for _, buffer in pieces]
        super().read_scattered(pieces)


def stored(path, shape, *, crc=False):
    """The array, its file, and the lazy tensor."""
    array = np.random.default_rng(0).integers(0, 1 << 14, shape, np.uint16)
    array.tofile(path)
    file = Counted(path)
    region = Region(file, 0, array.nbytes, zlib.crc32(array) if crc else None)
    return array, file, Stored.at(region, shape, DType.bfloat16)


def execute(files, out, *, slab=4 << 20, threads=4, windows=256 << 20, checks=(), **options):
    target = FolderTarget(out, overwrite=True, sources=())
    target.slab_size = lambda size: slab
    budget = engine.Budget(threads, windows, waiting_slabs=3)
    return engine.execute(Plan(files, list(checks)), target, budget, **options)


def save_llama(folder, *, sparse=False, **sizes):
    """A Hugging Face model of any size, without the time that transformers takes to build one."""
    config = {
        "model_type": "llama",
        "vocab_size": 4096,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
    } | sizes
    rows, width, inner = (config[f"{key}_size"] for key in ("vocab", "hidden", "intermediate"))
    layer = {f"self_attn.{letter}_proj": (width, width) for letter in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"model.embed_tokens": (rows, width), "lm_head": (rows, width), "model.norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * int(np.prod(shape))]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if sparse:
            file.truncate(file.tell() + size)
        else:
            np.random.default_rng(0).integers(0, 1 << 14, size // 2, np.uint16).tofile(file)
    return folder
