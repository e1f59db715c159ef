"""The Model Zoo's own checkpoints judge both directions: its logits, and its files."""

import json

import h5py
import pytest
import torch
from support import cerebras, files, models, samples
from torch.utils import _pytree

import weightferry
from weightferry.containers.unpickling import unpickle

SAMPLES = samples.folders("cerebras")
_COMPARED = (
    *("model_type", "architectures", "vocab_size", "max_position_embeddings", "n_positions"),
    *("num_key_value_heads", "rms_norm_eps", "rope_parameters", "tie_word_embeddings"),
    *("sliding_window", "layer_types", "num_experts_per_tok", "activation_function"),
)


def release_of(name):
    return "cs-" + ".".join(samples.about(SAMPLES[name])["model_zoo_release"][8:].split(".")[:2])


@pytest.mark.parametrize("name", SAMPLES)
def test_reading_gives_the_model_zoos_logits(name, out):
    expected, bare = SAMPLES[name] / "expected_hf", "headless" in name
    source = SAMPLES[name] / "checkpoint"
    report = weightferry.convert(source, out, model="llama-headless" if bare else None)
    assert report.source_format == release_of(name)
    if "mup" in name or "gemma2" in name:
        torch.testing.assert_close(models.weights(out), models.weights(expected))
    else:
        models.assert_same_weights(out, expected)
    ours, theirs = models.settings(out), models.settings(expected)
    theirs.get("rope_parameters", {}).pop("type", None)  # a second name of `rope_type`
    assert {key: ours.get(key) for key in _COMPARED} == {key: theirs.get(key) for key in _COMPARED}
    assert bare or cerebras.error_against_sample(out, name) < 1e-5


@pytest.mark.parametrize("name", [n for n in SAMPLES if "mup" not in n and "headless" not in n])
def test_writing_gives_the_model_zoos_tensors_and_fields(name, out):
    theirs = SAMPLES[name] / "checkpoint"
    weightferry.convert(SAMPLES[name] / "expected_hf", out, release_of(name), verify=True)
    expected = cerebras.stored(theirs)
    expected.setdefault("lm_head.weight", expected["embedding_layer.word_embeddings.weight"])
    files.assert_equal(cerebras.stored(out), expected)
    ours, theirs = cerebras.section(out), cerebras.section(theirs)
    for key in ours.keys() & theirs.keys() - {"moe", "pos_scaling_extra_args"}:
        assert ours[key] == pytest.approx(theirs[key]), key
    for key in theirs.keys() & {"moe", "pos_scaling_extra_args", "extra_attention_params"}:
        assert theirs[key].items() <= ours[key].items()


def written_beside(name, out):
    weightferry.convert(SAMPLES[name] / "expected_hf", out, release_of(name))
    return h5py.File(out / "model.mdl"), h5py.File(cerebras.only(SAMPLES[name], "*/*.mdl"))


def test_format_0_4_has_the_attributes_and_the_tree_of_their_saver(out):
    def tree(file):
        def walk(node):
            keys, children = node.state["context"] or (), node.state["children_specs"]
            inner = dict(zip(keys, map(walk, children), strict=True))
            return node.module, node.name, node.state["num_leaves"], inner

        return walk(unpickle(bytes.fromhex(file.attrs["__spec__"]), "spec"))

    ours, theirs = written_beside("cs20_gpt2", out)
    assert (ours.attrs["__version__"], tree(ours)) == (0.4, tree(theirs))
    assert {n: dict(d.attrs) for n, d in ours.items()} == {n: dict(theirs[n].attrs) for n in theirs}
    assert ours["model.lm_head.weight"] == ours["model.embedding_layer.word_embeddings.weight"]


def test_format_0_5_has_the_records_and_the_tree_of_their_saver(out):
    def tree(file):
        spec = _pytree.treespec_loads(json.loads(file.attrs["__spec__"])[1])
        return spec.unflatten([None] * spec.num_leaves)

    ours, theirs = written_beside("cs210_llama3_bf16", out)
    assert ours.attrs.keys() == theirs.attrs.keys()
    assert (ours.attrs["__version__"], ours.attrs["__SUCCESS__"]) == (0.5, True)
    assert tree(ours) == tree(theirs)
    for name, dataset in ours.items():
        key = f"{name}.__metadata__"
        mine, other = (json.loads(file.attrs[key]) for file in (ours, theirs))
        assert mine.pop(key).items() <= other.pop(key).items()
        assert (mine, dataset.dtype) == (other, theirs[name].dtype)
