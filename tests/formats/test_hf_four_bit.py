"""MXFP4, INT4 and NVFP4 releases and E8M0 scales, judged by the libraries that read them."""

import functools
import json
import shutil

import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from support import models
from support.lazy import assert_same_values
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import weightferry
from weightferry import DamagedError, RefusedError

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32}
DOWN = "model.layers.0.mlp.down_proj.weight"
TITLES = {
    "W4A16": "INT4",
    "NVFP4": "NVFP4",
    "MXFP4A16": "MXFP4",
    "modelopt": "NVFP4",
    "deepseek": "FP8 and MXFP4",
}


def by_compressed_tensors(folder, preset):
    model = models.build("llama", **SIZES)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    quantised = {
        n: module for n, module in model.named_modules() if hasattr(module, "weight_scale")
    }
    for module in quantised.values():
        module.weight_scale.data.uniform_(0.01, 0.1)
        if preset == "NVFP4":
            module.weight_scale.data *= 1000
            module.weight_global_scale.data.uniform_(700, 900)
            module.input_global_scale.data.fill_(3)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    stored, values = models.weights(folder), {}
    kind = BaseCompressor.get_value_from_registry(
        models.config(folder)["quantization_config"]["format"]
    )
    for name, module in quantised.items():
        parts = {n.removeprefix(name + "."): t for n, t in stored.items() if n.startswith(name)}
        values[name + ".weight"] = kind.decompress(parts, module.quantization_scheme)["weight"]
    return values


def matrices_in(folder):
    models.save(folder, "llama", **SIZES)
    return {n: t for n, t in models.weights(folder).items() if n.endswith("_proj.weight")}


def as_modelopt(folder):
    """The arithmetic is that of `NVFP4QTensor.dequantize`, in which no zero has a sign."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    changes, values = {}, {}
    for name, matrix in matrices_in(folder).items():
        rows, columns = matrix.shape
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = (torch.rand(rows, columns // 16) * 448).to(torch.float8_e4m3fn)
        whole = torch.rand(()) / 1e4
        changes |= {name: codes, name + "_scale": scales, name + "_scale_2": whole}
        changes[name.replace(".weight", ".input_scale")] = torch.rand(())
        unscaled = levels[torch.stack([codes & 15, codes >> 4], -1).long()].view(rows, -1, 16)
        values[name] = (unscaled * (scales.float() * whole)[..., None]).flatten(1).bfloat16()
    models.edit_weights(folder, changes)
    group = {"weights": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": {"a": group}}
    models.edit_config(folder, quantization_config=config)
    return values


def as_deepseek_v4(folder):
    """FP8 attention and FP4 feed-forward matrices, all with E8M0 scales named `scale`."""
    changes, values = {}, {}
    for name, matrix in matrices_in(folder).items():
        rows, columns = matrix.shape
        if ".mlp." in name:
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            grid = rows, columns // 32
        else:
            codes, grid = (
                matrix.mul(99).to(torch.float8_e4m3fn),
                (-(-rows // 128), -(-columns // 128)),
            )
        scales = torch.randint(117, 122, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        changes |= {name: codes, name.replace(".weight", ".scale"): scales}
        values[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    models.edit_weights(folder, changes)
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    models.edit_config(folder, quantization_config=config, expert_dtype="fp4")
    return values


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(kind):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("release")
        write = {"modelopt": as_modelopt, "deepseek": as_deepseek_v4}.get(kind)
        return folder, write(folder) if write else by_compressed_tensors(folder, kind)

    return make


@pytest.fixture
def release(kind, made, tmp_path):
    return shutil.copytree(made(kind)[0], tmp_path / "release")


@pytest.fixture
def values(kind, made):
    """What the reference decodes the release's matrices to."""
    return made(kind)[1]


def assert_decoded(tensors, values):
    assert all(name.endswith(".weight") for name in tensors)
    for name, expected in values.items():
        assert_same_values(tensors[name], expected)


@pytest.mark.parametrize("model_type", ["llama", "next_month"])
@pytest.mark.parametrize("kind", TITLES)
def test_a_release_decodes_as_its_reference_does(kind, model_type, release, values, out):
    models.edit_config(release, model_type=model_type)
    report = weightferry.convert(release, out, dtype="bfloat16", verify=True)
    assert f"Dequantised the {TITLES[kind]} weights to bfloat16." in report.notes
    assert_decoded(models.weights(out), values)
    assert not models.config(out).keys() & {"quantization_config", "expert_dtype"}


@pytest.mark.parametrize("model_type", ["llama", "next_month"])
@pytest.mark.parametrize("kind", TITLES)
def test_diff_compares_the_decoded_values(model_type, release, values, out):
    models.edit_config(release, model_type=model_type)
    weightferry.convert(release, out, dtype="bfloat16")
    assert weightferry.diff(release, out).same
    models.edit_weights(out, {DOWN: values[DOWN].flip(1)})
    assert len(weightferry.diff(release, out).weights) == 1


@pytest.mark.parametrize("kind", TITLES)
def test_a_release_is_copied_as_it_is_and_other_targets_name_the_flag(kind, release, out):
    with pytest.raises(RefusedError, match=f"The source is {TITLES[kind]},.*--dtype bfloat16"):
        weightferry.convert(release, out, "megatron")
    weightferry.convert(release, out, verify=True)
    stored, streamed = models.weights(release), dict(weightferry.open(release).stream())
    for copy in (models.weights(out), streamed):
        assert copy.keys() == stored.keys()
        for name, tensor in stored.items():
            assert_same_values(copy[name], tensor)
    for key in ("quantization_config", "expert_dtype"):
        assert models.config(out).get(key) == models.config(release).get(key)


@pytest.mark.parametrize("kind", TITLES)
def test_decoding_is_part_of_any_route(release, values, tmp_path, out):
    weightferry.convert(release, tmp_path / "ranks", "megatron-torch", tp=2, dtype="bfloat16")
    weightferry.convert(tmp_path / "ranks", out)
    assert_decoded(models.weights(out), values)


@pytest.mark.parametrize("kind", TITLES)
def test_load_transformers_has_the_decoded_values(release, values):
    assert_decoded(weightferry.load_transformers(release).state_dict(), values)


@pytest.mark.parametrize("kind", ["W4A16", "NVFP4", "deepseek"])
def test_an_adapter_is_merged_into_the_unrounded_values(release, tmp_path, out):
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    a, b = torch.randn(1, 256), torch.randn(128, 1) / 10
    prefix = "base_model.model." + DOWN.removesuffix("weight")
    factors = {prefix + "lora_A.weight": a, prefix + "lora_B.weight": b}
    models.save_file(factors, adapter / "adapter_model.safetensors")
    weightferry.convert(release, tmp_path / "wide", dtype="float32")
    weightferry.convert(release, out, dtype="bfloat16", lora=adapter)
    expected = models.weights(tmp_path / "wide")[DOWN] + b @ a
    assert_same_values(models.weights(out)[DOWN], expected.bfloat16())


@pytest.mark.parametrize("kind", ["deepseek"])
def test_dtype_fp8_keeps_the_fp8_codes_and_leaves_no_word_of_fp4(release, out):
    weightferry.convert(release, out, dtype="fp8")
    name, ours, theirs = "model.layers.0.self_attn.o_proj.", *map(models.weights, (out, release))
    assert_same_values(ours[name + "weight"], theirs[name + "weight"])
    assert_same_values(ours[name + "weight_scale_inv"], theirs[name + "scale"].float())
    assert ours[DOWN].dtype is torch.float8_e4m3fn
    assert "expert_dtype" not in models.config(out)


@pytest.mark.parametrize("kind", ["modelopt"])
def test_modelopt_may_describe_itself_only_in_a_file_of_its_own(release, values, tmp_path, out):
    models.edit_config(release, "quantization_config")
    file = release / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}))
    weightferry.convert(release, out, dtype="bfloat16")
    assert_decoded(models.weights(out), values)
    assert not (out / file.name).exists()
    weightferry.convert(release, tmp_path / "copy")
    assert (tmp_path / "copy" / file.name).read_bytes() == file.read_bytes()

    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(RefusedError, match=r"hf_quant_config\.json.*NVFP4_AWQ"):
        weightferry.convert(release, tmp_path / "other", dtype="bfloat16")


@pytest.mark.parametrize("kind", ["W4A16"])
def test_inspect_counts_values_under_the_name_of_their_scheme(release, values):
    assert weightferry.open(release).dtypes["int4"] == sum(t.numel() for t in values.values())


@pytest.mark.parametrize(
    ("kind", "changes", "error", "message"),
    [
        ("W4A16", {"_scale": None}, DamagedError, "weight_scale beside it"),
        ("W4A16", {"_scale": torch.ones(128, 4)}, DamagedError, r"\[128, 4\].*\[128, 2\]"),
        ("W4A16", {"_shape": torch.tensor([128, 250])}, RefusedError, r"is not \[128, 256\]"),
        ("W4A16", {"_g_idx": torch.arange(256)}, RefusedError, "weight_g_idx"),
        ("W4A16", {"_zero_point": torch.ones(16, 2).int()}, RefusedError, "is not zero"),
        ("W4A16", {"": torch.ones(128, 256)}, DamagedError, "it has both"),
        ("NVFP4", {"_global_scale": None}, DamagedError, "weight_global_scale beside it"),
        ("NVFP4", {"_scale": torch.ones(128, 16).byte()}, RefusedError, "weight_scale is uint8"),
        ("modelopt", {"_scale_2": torch.ones(2)}, DamagedError, "weight_scale_2 has the shape"),
        ("MXFP4A16", {"_packed": torch.ones(128, 32).int()}, RefusedError, "weight_packed"),
    ],
)
def test_parts_that_do_not_fit_stop_even_an_unknown_family(changes, error, message, release, out):
    models.edit_config(release, model_type="next_month")
    models.edit_weights(release, {DOWN + suffix: tensor for suffix, tensor in changes.items()})
    with pytest.raises(error, match=message):
        weightferry.convert(release, out, dtype="bfloat16")
    assert not out.exists()
