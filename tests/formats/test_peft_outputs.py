"""In every family, peft computes with an adapter that we wrote what the merged model does."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import adapters, family_samples, models
from support.arrays import stored
from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

import weightferry
from weightferry.dialects.hf import adapter_writer, peft_limits
from weightferry.dialects.hf.families import by_model_type
from weightferry.findings import Findings
from weightferry.model.adapter import Adapter, Update
from weightferry.pipeline.load import load

SAMPLES = family_samples.by_model_type() | {
    name: family_samples.by_name()[name] for name in ("gemma4_text_moe", "nemotron_h_latent_moe")
}
RECIPES = ["maverick", "scout_text", "mixtral", "qwen2_moe", "qwen3_moe"]
IDS = [token % 40 for token in models.IDS]


def is_matrix(weight, a):
    return a.use_of(weight) == "matrix" and weight.role != peft_limits.REFUSED_ROLE


def first_with_experts(a):
    return next(filter(a.has_experts, range(a.num_hidden_layers)))


# What an adapter may train. The first two need no experts.
PARTS = [
    lambda w, a: is_matrix(w, a) and w.expert is None,
    lambda w, a: is_matrix(w, a) and w.expert is None and w.layer == 1,
    is_matrix,
    lambda w, a: w.role == "router",
    lambda w, a: is_matrix(w, a) or w.role == "router",
    lambda w, a: (is_matrix(w, a) or w.role == "router") and w.layer == 1,
    lambda w, a: w.role == "router" and w.layer == first_with_experts(a),
]


def write_adapter(model, folder, is_trained, findings):
    """As Megatron-Bridge leaves one: its routers' biases have moved too."""
    generator = np.random.default_rng(0)

    def random(*shape):
        return stored(generator.normal(0, 0.2, shape).astype(np.float32))

    a, shared = model.architecture, functools.cache(lambda columns: random(4, columns))
    shapes = {
        w: shape
        for w, shape in a.shapes().items()
        if w.layer in range(a.num_hidden_layers) and not w.role.startswith("vision")
    }
    updates = {
        w: Update(random(shape[0], 4), shared(shape[1]), 6)
        for w, shape in shapes.items()
        if len(shape) == 2 and is_trained(w, a)
    }
    biases = {w: random(*shape) for w, shape in shapes.items() if w.role == "router_bias"}
    state = adapter_writer.write(Adapter("it", a, updates, biases), model, None, None, findings)
    folder.mkdir()
    tensors = {name: tensor.read().view(np.float32) for name, tensor in state.tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    ((name, config),) = state.configs.items()
    (folder / name).write_text(json.dumps(config.values))
    return folder


@pytest.mark.parametrize("name", [*SAMPLES, *RECIPES])
def test_peft_applies_all_of_the_adapter(name, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "IDS", IDS)
    source = SAMPLES[name] / "expected_hf" if name in SAMPLES else saved(name)
    weightferry.convert(source, base := tmp_path / "base", dtype="float32")
    model, before = load(base, {}).model, models.logits(base, IDS)
    for number, part in enumerate(PARTS if model.architecture.num_experts else PARTS[:2]):
        adapter = write_adapter(model, tmp_path / f"adapter {number}", part, Findings())
        weightferry.convert(base, out := tmp_path / f"merged {number}", lora=adapter)
        merged = models.logits(out, IDS)
        assert models.error(merged, before) > 0.01, number
        assert models.error(adapters.logits(base, adapter), merged) < 1e-4, number


def test_the_translated_types_are_those_of_transformers():
    patterns = {"mixtral": "mixtral", "qwen2_moe": "qwen2_moe"} | _MODEL_TO_CONVERSION_PATTERN
    translated = {n for n in by_model_type() if patterns.get(n) in ("mixtral", "qwen2_moe")}
    assert translated | {"kimi_k2"} == peft_limits.TRANSLATED  # which loads as DeepSeek-V3


def test_a_module_that_peft_refuses_is_a_stop(tmp_path):
    base, findings = SAMPLES["nemotron_h"] / "expected_hf", Findings()
    model = load(base, {}).model
    adapter = write_adapter(model, tmp_path / "a", lambda w, a: w.role == "mamba_out", findings)
    assert "--accept target_modules" in findings.refusals[0]
    with pytest.raises(ValueError, match="out_proj"):
        adapters.logits(base, adapter)
