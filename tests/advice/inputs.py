"""Small sources for the cases, made from the samples without torch."""

import itertools
import json
import shutil
import zipfile

import numpy as np
import yaml
from safetensors.numpy import load_file, save_file
from support import samples

import weightferry


class Inputs:
    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self.out = folder / "out"

    def new(self):
        return self._folder / str(next(self._numbers))

    def sample(self, name, part="checkpoint"):
        ecosystem, _, name = name.partition("/")
        return shutil.copytree(samples.folders(ecosystem)[name] / part, self.new())

    def llama(self, **settings):
        """In float16, with 2 layers, 5 heads, a hidden size of 40 and 79 tokens."""
        return edit_json(self.sample("cerebras/cs210_mha_fp16", "expected_hf"), **settings)

    def mixtral(self):
        return self.sample("cerebras/cs210_mixtral", "expected_hf")

    def converted(self, source, to, **options):
        weightferry.convert(source, folder := self.new(), to, **options)
        return folder

    def cerebras(self, release="cs-2.3", **fields):
        folder = self.converted(self.llama(), release)
        edit_yaml(folder / "params.yaml", **fields)
        return folder

    def tokenizer(self, size=79):
        (folder := self.new()).mkdir()
        model = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(size)}, "unk_token": "w0"}
        core = {"model": model, "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
        (folder / "tokenizer.json").write_text(json.dumps(core))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    def adapter(self, folder=None, width=40, **settings):
        (folder := folder or self.new()).mkdir(exist_ok=True)
        module = "base_model.model.model.layers.0.self_attn.q_proj"
        a = np.full((2, width), 0.01, np.float32)
        factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": a.T.copy()}
        save_file(factors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 2} | settings))
        return folder

    def convert(self, source, *flags):
        return ["convert", source, self.out, "--verify", *flags]


def _edited(values, changes):
    """None removes an entry."""
    return {key: value for key, value in (values | changes).items() if value is not None}


def edit_json(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(_edited(json.loads(file.read_text()), changes)))
    return folder


def edit_yaml(file, **changes):
    document = yaml.safe_load(file.read_text())
    file.write_text(yaml.safe_dump(document | {"model": _edited(document["model"], changes)}))


def edit_weights(folder, edit):
    """`edit` takes the tensors and returns the changes."""
    (file,) = folder.glob("*.safetensors")
    tensors = load_file(file)
    save_file(_edited(tensors, edit(tensors)), file)
    return folder


def edit_pickle(file, edit):
    """Of a file that torch saved. `edit` takes the pickle's bytes and returns the new ones."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, edit(content) if name.endswith("data.pkl") else content)


def with_key_renamed(content, old, new):
    """In a pickle, a string follows its length."""
    return content.replace(*(len(key).to_bytes(4, "little") + key.encode() for key in (old, new)))
