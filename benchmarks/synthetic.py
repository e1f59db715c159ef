"""Writes a Hugging Face model with random weights: synthetic.py MODEL FOLDER [LAYERS]."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS
from weightferry import engine
from weightferry.dialects.hf import config, spelling
from weightferry.findings import Findings
from weightferry.formats.hf.format import HuggingFaceFolder
from weightferry.model import Model
from weightferry.plan import Plan
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import from_floats

_POOL = from_floats(np.random.default_rng(0).normal(0, 0.02, 1 << 24), DType.bfloat16).astype("u2")


class Noise(Tensor):
    def __init__(self, name, shape):
        super().__init__(shape, DType.bfloat16)
        self._name = name

    def fill(self, start, out, reader):
        first = zlib.crc32(f"{self._name}{start}".encode()) % (len(_POOL) - out.size)
        out[...] = _POOL[first : first + out.size].reshape(out.shape)


def save(state, folder):
    files = HuggingFaceFolder(max_shard_size=10**9).lay_out(state).files
    target = FolderTarget(folder, overwrite=True, sources=())
    engine.execute(Plan(files), target, engine.Budget(4, 1 << 27))


def write(settings, folder):
    settings = spelling.flat(settings)
    family, architecture = config.read(settings, "the benchmark's model")
    weights = {weight: Noise(weight, shape) for weight, shape in architecture.shapes().items()}
    model = Model(architecture, weights, family=family.model_type, hf_config=settings)
    save(HuggingFaceFolder().dialect.write(model, Findings()), folder)

    # The vendors' tools will not run without a tokenizer.
    words = {f"w{number}": number for number in range(architecture.vocab_size)}
    vocabulary = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w1", "eos_token": "w2"}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": vocabulary}))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    (folder / "generation_config.json").write_text('{"bos_token_id": 1, "eos_token_id": 2}')


if __name__ == "__main__":
    layers = {"num_hidden_layers": int(sys.argv[3])} if sys.argv[3:] else {}
    write(MODELS[sys.argv[1]] | layers, Path(sys.argv[2]))
