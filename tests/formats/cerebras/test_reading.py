"""Sources as runs and users leave them."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
import yaml
from support import cerebras, models
from support.cerebras import edit_params

import weightferry
from weightferry import DamagedError, RefusedError, UsageError
from weightferry.dialects.cerebras import fields

NORM = "transformer_decoder.layers.0.norm1.weight"
VALUES = "transformer_decoder.layers.1.self_attn.proj_v_dense_layer.weight"
HF_NORM, HF_VALUES = (
    "model.layers.0.input_layernorm.weight",
    "model.layers.1.self_attn.v_proj.weight",
)


@pytest.fixture
def written(saved, tmp_path):
    def write(release="cs-2.3", recipe="llama_square"):
        folder = tmp_path / "source"
        weightferry.convert(saved(recipe), folder, release)
        return folder

    return write


def hf_weight(source, name, out):
    weightferry.convert(source, out)
    return models.weights(out)[name]


def test_a_training_checkpoint_needs_no_yaml(tmp_path, out):
    source = cerebras.copy_of_sample("cs210_train", tmp_path)
    (source / "params.yaml").unlink()
    report = weightferry.convert(source / "checkpoint_2.mdl", out)
    assert cerebras.error_against_sample(out, "cs210_train") < 1e-5
    assert "optimizer state" in report.left_behind


def test_params_embedded_in_format_0_4(written, saved, out):
    source = written()
    leaves = {f"params.model.{k}": v for k, v in cerebras.section(source).items()}
    with h5py.File(source / "model.mdl", "a") as file:
        for key, value in (leaves | {"version": "2.2.1"}).items():
            text = isinstance(value, str)
            leaf = file.create_dataset(
                f"__metadata__.0.{key}", data=h5py.Empty("f") if text else value
            )
            leaf.attrs["__H5_TYPE__"] = "StringH5Type" if text else "ScalarH5Type"
            leaf.attrs["string_value"] = str(value)
    (source / "params.yaml").unlink()
    assert weightferry.convert(source, out).source_format == "cs-2.2"
    models.assert_same_weights(out, saved("llama_square"))


def test_params_that_disagree_need_config(tmp_path):
    source = edit_params(cerebras.copy_of_sample("cs210_train", tmp_path), rope_theta=7.0)
    with pytest.raises(UsageError, match=r"differ in rope_theta.*--config"):
        weightferry.open(source)
    assert weightferry.open(source, config=source / "params.yaml").architecture.rope_theta == 7


def test_missing_and_surplus_files(written, tmp_path):
    source = written()
    elsewhere = shutil.move(source / "params.yaml", tmp_path)
    with pytest.raises(UsageError, match="--config"):
        weightferry.open(source)
    shutil.copy(source / "model.mdl", source / "other.mdl")
    with pytest.raises(UsageError, match=r"model.mdl, other.mdl. Name one"):
        weightferry.open(source, config=elsewhere)
    assert weightferry.open(source / "other.mdl", config=elsewhere).format == "cs-2.3"


def test_yaml_as_people_save_it(written):
    source = written()
    expected, file = weightferry.open(source).architecture, source / "params.yaml"
    text = file.read_text().replace("0.0003", "3e-4").replace("swiglu", "SwiGLU")
    text = text.replace("model:", "shared: &shared\n  vocab_size: 101\nmodel:\n  <<: *shared")
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert weightferry.open(source).architecture == expected


@pytest.mark.parametrize(("release", "rotated"), [("cs-2.1", 16), ("cs-2.2", 4), (None, None)])
def test_an_absent_rotary_dim_depends_on_the_release(release, rotated, tmp_path):
    source = edit_params(
        cerebras.copy_of_sample("cs210_llama3_bf16", tmp_path), "rotary_dim", "name"
    )
    edit_params(source, "pos_scaling_type", "pos_scaling_extra_args")
    if release:
        assert weightferry.open(source, source_format=release).architecture.rotary_dim == rotated
    else:
        with pytest.raises(UsageError, match=r"no rotary_dim.*--from cs-X\.Y"):
            weightferry.open(source)


def test_an_old_saver_or_a_new_field_tells_the_release(written, tmp_path):
    assert (
        weightferry.open(edit_params(written("cs-2.1"), "rotary_dim")).architecture.rotary_dim == 6
    )
    named = edit_params(cerebras.copy_of_sample("cs210_llama3_bf16", tmp_path), "rotary_dim")
    assert weightferry.open(named).architecture.rotary_dim == 4


def test_a_field_that_the_named_release_ignored_is_not_applied_in_silence(written):
    source = written()
    with pytest.raises(RefusedError, match=r"cs-2\.0 ignores.*--set rope_theta=10000"):
        weightferry.open(source, source_format="cs-2.0")
    as_run = weightferry.open(source, source_format="cs-2.0", set={"rope_theta": 10000})
    assert as_run.architecture.rope_theta == 10000


@pytest.mark.parametrize("key", [*fields.SWITCHES, "use_untied_layer_norm"])
def test_what_changes_the_function_is_refused_by_name(key, tmp_path):
    group, _, inner = key.partition(".")
    model = {"num_heads": 4, group: {inner: 7} if inner else 7}
    (file := tmp_path / "params.yaml").write_text(yaml.safe_dump({"model": model}))
    with pytest.raises(RefusedError, match=f"--accept {key}"):
        weightferry.convert_config(file)
    assert weightferry.convert_config(file, accept=[key]).format == "hf"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"position_embedding_type": "alibi"}, RefusedError, "position_embedding_type"),
        ({"position_embedding_type": None}, RefusedError, "position_embedding_type"),
        ({"pos_scaling_type": "longrope"}, RefusedError, "pos_scaling_type"),
        ({"pos_scaling_type": "yarn"}, DamagedError, "original_max_position_embeddings"),
        ({"nonlinearity": "liglu"}, RefusedError, "nonlinearity"),
        ({"name": "t5"}, RefusedError, "'t5'"),
        ({"num_heads": 100}, DamagedError, "num_heads"),
        ({"rotary_dim": 8}, DamagedError, "rotary_dim"),
        ({"filter_size": 50}, DamagedError, "linear_layer_for_glu.weight has the shape"),
        ({"num_hidden_layers": 3}, RefusedError, "layers.3"),
    ],
)
def test_bad_params_are_named(changes, error, message, written):
    source = edit_params(written(), **changes)
    with pytest.raises(error, match=message):
        weightferry.open(source)


def test_masks_and_sideband_nans_become_zeros(written, out):
    source = written()
    tensors = cerebras.stored(source)
    mask = torch.arange(48 * 48).reshape(48, 48) % 3 > 0
    expected = tensors[VALUES].masked_fill(~mask, 0)
    cerebras.save_with_torch(source, tensors | {VALUES + "_mask": mask})
    assert torch.equal(hf_weight(source, HF_VALUES, out / "masked"), expected)

    cerebras.save_with_torch(source, tensors | {VALUES: expected.masked_fill(~mask, torch.nan)})
    edit_params(source, sections={"sparsity": {"type": "sideband"}})
    assert torch.equal(hf_weight(source, HF_VALUES, out / "sideband"), expected)


def test_either_name_of_a_pair_is_enough_but_the_two_must_agree(written, saved, out):
    source = written(recipe="llama_tied")
    tensors = cerebras.stored(source)
    halves = dict.fromkeys(
        ("embedding_layer.word_embeddings.weight", "transformer_decoder.norm.weight")
    )
    weightferry.convert(cerebras.save_with_torch(source, tensors | halves), out)
    models.assert_same_weights(out, saved("llama_tied"))
    for name in ("lm_head.weight", "ln_f.weight"):
        cerebras.save_with_torch(source, tensors | {name: tensors[name] + 1})
        with pytest.raises(RefusedError, match=f"{name} differs"):
            weightferry.convert(source, out, overwrite=True)


@pytest.mark.parametrize("infix", ["", "ffn."])
def test_experts_that_are_stored_one_by_one(infix, written, saved, out):
    source, tensors = written(recipe="mixtral"), {}
    for name, tensor in cerebras.stored(source).items():
        parts = enumerate(tensor.unbind(1)) if "fused_ffns" in name else [(None, tensor)]
        for expert, part in parts:
            renamed = name.replace("fused_ffns.", f"experts.{expert}.{infix}")
            tensors[renamed.replace("expert_weights", "weight")] = part
    weightferry.convert(cerebras.save_with_torch(source, tensors), out)
    assert models.error(models.logits(out), models.logits(saved("mixtral"))) == 0


def replace_leaf(source, **attributes):
    with h5py.File(source / "model.mdl", "a") as file:
        del file[f"model.{NORM}"]
        file.create_dataset(f"model.{NORM}", data=h5py.Empty("i2")).attrs.update(attributes)
    return source


def replace_record(source, **record):
    with h5py.File(source / "model.mdl", "a") as file:
        key = f"model.{NORM}.__metadata__"
        file.attrs[key] = json.dumps(json.loads(file.attrs[key]) | {key: record})
    return source


def test_constants_and_pointers_in_format_0_4(written, saved, out):
    source = written()
    replace_leaf(
        source, __H5_TYPE__="DeferredFullTensor", shape=[48], fill_value=1.5, is_bfloat16=True
    )
    assert hf_weight(source, HF_NORM, out / "full").tolist() == [1.5] * 48
    pointer = {"__H5_TYPE__": "DeferredH5Tensor", "key": "model.ln_f.weight"}
    final = models.weights(saved("llama_square"))["model.norm.weight"]
    replace_leaf(source, **pointer, link_to_self=True)
    assert torch.equal(hf_weight(source, HF_NORM, out / "pointer"), final)
    with pytest.raises(RefusedError, match=f"{NORM}.*another file"):
        weightferry.open(replace_leaf(source, **pointer, filepath="older.mdl"))


def test_constants_and_pointers_in_format_0_5(written, out):
    source = written("cs-2.10")
    replace_record(
        source, __TYPE__="DeferredFullTensor", shape=[48], dtype="torch.float16", fill_value=2
    )
    assert hf_weight(source, HF_NORM, out).tolist() == [2] * 48
    with pytest.raises(RefusedError, match=f"{NORM}.*another file"):
        weightferry.open(replace_record(source, __TYPE__="DeferredObject", path="older.mdl"))


def test_format_0_3_has_numpy_arrays_and_no_saver(written, saved, out):
    source = written()
    with h5py.File(source / "model.mdl", "a") as file:
        file.attrs["__version__"] = 0.3
        del file.attrs["__cstorch_version__"]
        for dataset in file.values():
            dataset.attrs["__H5_TYPE__"] = "NumpyArrayH5Type"
    assert weightferry.convert(source, out).source_format == "cs-1.9"
    models.assert_same_weights(out, saved("llama_square"))


def half_written(file):
    with h5py.File(file, "a") as root:
        del root.attrs["__SUCCESS__"]


def zeroed_strings(file):
    data = bytearray(file.read_bytes())
    start = data.rindex(b"GCOL") + 16
    data[start : start + 512] = bytes(512)
    file.write_bytes(data)


def newer(file):
    with h5py.File(file, "a") as root:
        root.attrs["__version__"] = np.float64(0.6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-999]), "truncated"),
        (lambda file: file.write_bytes(b""), "neither HDF5"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
        (half_written, "half written"),
        (zeroed_strings, "damaged"),
        (newer, "Upgrade"),
    ],
)
def test_damage_is_named_and_nothing_is_written(damage, message, written, out):
    source = written("cs-2.10")
    damage(source / "model.mdl")
    with pytest.raises(DamagedError, match=f"{re.escape(str(source))}/model.mdl.*{message}"):
        weightferry.convert(source, out)
    assert not out.exists()
