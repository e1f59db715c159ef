"""Puts a LoRA adapter for every matrix of every layer in FOLDER/lora: adapter.py FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import weightferry

RANK = 16


def write_adapter(folder):
    random, tensors = np.random.default_rng(0), {}
    for name, weight in weightferry.open(folder).weights.items():
        if name.endswith("_proj.weight"):
            rows, columns = weight.shape
            for letter, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
                key = "base_model.model." + name.replace("weight", f"lora_{letter}.weight")
                tensors[key] = random.normal(0, 0.02, shape).astype(np.float32)
    (folder / "lora").mkdir()
    save_file(tensors, folder / "lora/adapter_model.safetensors")
    (folder / "lora/adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 32}))


if __name__ == "__main__":
    write_adapter(Path(sys.argv[1]))
