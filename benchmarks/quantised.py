"""Stores a model's experts again as random codes and scales: quantised.py FOLDER SCHEME.

These are the schemes that weightferry reads but does not write.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.synthetic import save
from weightferry.containers import safetensors
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import locate
from weightferry.tensors import DType
from weightferry.tensors.arithmetic import from_floats
from weightferry.tensors.in_memory import Array

_RANDOM = np.random.default_rng(0)


def _bytes(shape, low, high, dtype):
    return Array(_RANDOM.integers(low, high, shape, np.uint8).view(dtype.bits), dtype)


def _floats(values, dtype):
    return Array(from_floats(np.asarray(values, np.float32), dtype), dtype)


def int4(rows, columns):
    """As in Kimi K2.5."""
    scales = _RANDOM.normal(0, 0.006, (rows, columns // 32))
    return {
        "weight_packed": _bytes((rows, columns // 2), 0, 256, DType.int32),
        "weight_scale": _floats(scales, DType.bfloat16),
    }


def nvfp4(rows, columns):
    return {
        "weight_packed": _bytes((rows, columns // 2), 0, 256, DType.uint8),
        "weight_scale": _bytes((rows, columns // 16), 80, 127, DType.float8_e4m3fn),
        "weight_global_scale": _floats([27_000], DType.float32),
    }


def e8m0(rows, columns):
    """FP8 whose scales are powers of two, as in DeepSeek V4."""
    return {
        "weight": _bytes((rows, columns), 0, 127, DType.float8_e4m3fn),
        "scale": _bytes((rows // 128, columns // 128), 112, 118, DType.float8_e8m0fnu),
    }


def _compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "strategy": "group", **weights}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


SCHEMES = {
    "int4": (int4, _compressed(type="int", group_size=32)),
    "nvfp4": (nvfp4, _compressed(type="float", group_size=16)),
    "e8m0": (e8m0, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}


def rewrite(folder, scheme):
    encode, quantization = SCHEMES[scheme]
    tensors, by_shape = {}, {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in safetensors.read(locate(file)).items():
            if ".experts." not in name:
                tensors[name] = tensor
                continue
            if tensor.shape not in by_shape:
                by_shape[tensor.shape] = encode(*tensor.shape)
            stem = name.removesuffix("weight")
            tensors |= {stem + part: each for part, each in by_shape[tensor.shape].items()}
    config = json.loads((folder / "config.json").read_text())
    configs = {"config.json": ConfigFile(config | {"quantization_config": quantization})}
    save(StateDict(configs=configs, tensors=tensors), new := folder.with_name("quantised"))
    shutil.rmtree(folder)
    new.rename(folder)


if __name__ == "__main__":
    rewrite(Path(sys.argv[1]), sys.argv[2])
