"""FP8 releases. The judges are torch's arithmetic, transformers' loader and compressed-tensors."""

import json
import re
import shutil

import pytest
import torch
import transformers
from support import family_samples, models
from support import fp8 as reference
from support.lazy import assert_same_values

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

ALL = 10_000
DOWN = "model.layers.1.mlp.down_proj.weight"
WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


def compressed(*groups, **more):
    schemes = ({"weights": {"type": "float", "num_bits": 8} | group} for group in groups)
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(schemes))} | more


# The config, the block, the name and the type of a scale, and its shape if not that of the grid.
RELEASES = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, (16, 32), "_scale_inv"),
    "qwen": (
        {"quant_method": "fp8", "weight_block_size": [8, 8]},
        *((8, 8), "_scale_inv", torch.bfloat16),
    ),
    "tensor": ({"quant_method": "fp8"}, (ALL, ALL), "_scale", torch.float32, ()),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, ALL), "_scale"),
    "channel": (compressed({"strategy": "channel"}), (1, ALL), "_scale", torch.bfloat16),
    "groups": (compressed({"strategy": "group", "group_size": 4}), (1, 4), "_scale"),
}


def release(folder, config, block, suffix, scale_dtype=torch.float32, scale_shape=None):
    """Quantise a saved model where it is. Returns the float32 values that it then stands for."""
    values, changes = models.weights(folder), {}
    for name, tensor in values.items():
        if re.search(r"(proj|proj_with_mqa|\.w\d)(\.weight)?$", name) and "vision" not in name:
            changes[name], scales = reference.quantised(tensor, block, scale_dtype)
            values[name] = reference.dequantised(changes[name], scales, block)
            changes[name + suffix] = scales if scale_shape is None else scales.reshape(scale_shape)
    models.edit_weights(folder, changes)
    models.edit_config(folder, quantization_config=config)
    return values


def assert_dequantised(folder, values, dtype=torch.bfloat16):
    found = models.weights(folder)
    assert found.keys() == values.keys()
    for name, tensor in values.items():
        assert_same_values(found[name], tensor if "e_score" in name else tensor.to(dtype))
    assert "quantization_config" not in json.dumps(models.config(folder))


def assert_same_bytes(first, second):
    first, second = models.weights(first), models.weights(second)
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert_same_values(second[name], tensor)


@pytest.fixture
def blocks(llama):
    release(llama, *RELEASES["blocks"])
    return llama


@pytest.mark.parametrize("kind", RELEASES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_kind_of_scale_dequantises_exactly(kind, dtype, llama, out):
    values = release(llama, *RELEASES[kind])
    weightferry.convert(llama, out, dtype=dtype)
    assert_dequantised(out, values, getattr(torch, dtype))
    assert models.config(out)["torch_dtype"] == dtype


@pytest.mark.parametrize(
    ("recipe", "to", "options"),
    [
        ("deepseek_v3", "megatron", {}),
        ("glm4_moe", "megatron-torch", {"tp": 2, "ep": 2}),
        ("mixtral", "nemo", {}),
        ("scout", "hf", {}),
    ],
)
def test_dequantising_is_part_of_any_route(recipe, to, options, copy_of, tmp_path, out):
    source = copy_of(recipe)
    values = release(source, *RELEASES["blocks"])
    weightferry.convert(source, tmp_path / "there", to, dtype="bfloat16", **options)
    weightferry.convert(tmp_path / "there", out, base=source)
    assert_dequantised(out, values)
    for text in models.contents(tmp_path / "there").values():
        assert b"quantization_config" not in text


def test_block_sizes_that_a_tool_made_floats_are_written_as_integers(llama, out):
    release(llama, *RELEASES["blocks"])
    stated = models.config(llama)["quantization_config"]
    sizes = [float(size) for size in stated["weight_block_size"]]
    models.edit_config(llama, quantization_config=stated | {"weight_block_size": sizes})
    weightferry.convert(llama, out)
    assert set(map(type, models.config(out)["quantization_config"]["weight_block_size"])) == {int}


def test_a_sidecar_cannot_bring_the_quantization_config_back(llama, tmp_path, out):
    weightferry.convert(llama, tmp_path / "there", "megatron")
    (file,) = (tmp_path / "there").rglob("weightferry.json")
    memory = json.loads(file.read_text())
    memory["hf_config"]["quantization_config"] = {"quant_method": "fp8"}
    file.write_text(json.dumps(memory))
    weightferry.convert(tmp_path / "there", out)
    assert "quantization_config" not in models.config(out)


@pytest.mark.parametrize(("recipe", "kind"), [("deepseek_v3", "blocks"), ("scout", "tensor")])
def test_hf_to_hf_keeps_codes_and_scales(recipe, kind, copy_of, out):
    source = copy_of(recipe)
    if kind == "tensor":  # one for each of the stacked experts
        release(source, *RELEASES[kind][:-1])
    else:
        release(source, *RELEASES[kind])
    weightferry.convert(source, out, max_shard_size="50kB")
    assert_same_bytes(source, out)
    assert models.config(out)["quantization_config"] == RELEASES[kind][0]


@pytest.mark.parametrize(
    ("sample", "spelling"),
    [
        ("gemma4_text_moe", "{expert}.{matrix}"),
        ("qwen3_vl_moe_tp2", "{expert}.{matrix}"),
        ("qwen3_vl_moe_tp2", "{matrix}.{expert}"),
    ],
)
def test_experts_that_a_quantiser_stored_apart_are_stacked_again(sample, spelling, tmp_path, out):
    source = shutil.copytree(family_samples.by_name()[sample] / "expected_hf", tmp_path / "source")
    held = models.load(source).state_dict()
    stacked = [
        name for name in held if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]
    changes, expected = dict.fromkeys(stacked), {}
    for name in stacked:
        experts, _, fused = name.rpartition(".")
        matrices = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        values = []
        for expert, tensor in enumerate(held[name]):
            for matrix, part in zip(matrices, tensor.chunk(len(matrices)), strict=True):
                stored = f"{experts}.{spelling.format(expert=expert, matrix=matrix)}.weight"
                codes, scales = reference.quantised(part, (1, ALL))
                changes |= {stored: codes, stored + "_scale": scales}
                values.append(reference.dequantised(codes, scales, (1, ALL)))
        expected[name] = torch.cat(values).view_as(held[name])
    models.edit_weights(source, changes)
    models.edit_config(source, quantization_config=RELEASES["channel"][0])

    weightferry.convert(source, out, dtype="float32")
    assert expected
    torch.testing.assert_close(models.load(out).state_dict(), held | expected, rtol=0, atol=0)
    weightferry.convert(source, tmp_path / "copy")
    assert_same_bytes(source, tmp_path / "copy")


def test_activation_scales_are_kept_or_listed(blocks, tmp_path):
    name = "model.layers.0.mlp.up_proj.input_scale"
    models.edit_weights(blocks, {name: torch.tensor([0.5])})
    assert not weightferry.convert(blocks, tmp_path / "same").left_behind
    assert name in models.weights(tmp_path / "same")
    report = weightferry.convert(blocks, tmp_path / "wide", dtype="bfloat16")
    assert report.left_behind == [f"activation scales: {name}"]


def test_a_dropped_tensor_takes_its_scale_along(blocks, out):
    stored = models.weights(blocks)
    models.edit_weights(blocks, {f"extra{end}": stored[DOWN + end] for end in ("", "_scale_inv")})
    weightferry.convert(blocks, out, drop="extra")
    assert models.weights(out).keys() == stored.keys()


def test_inspect_shows_the_stored_types(blocks):
    assert list(weightferry.open(blocks).dtypes) == ["float8_e4m3fn", "bfloat16"]


@pytest.mark.parametrize(
    "options", [{"to": "megatron"}, {"to": "nemo"}, {"model": "mistral"}], ids=str
)
def test_what_cannot_keep_the_scales_is_refused_with_the_hint(options, blocks, out):
    with pytest.raises(RefusedError, match="--dtype bfloat16"):
        weightferry.convert(blocks, out, **options)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "fp6"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed({"type": "int"}), "8-bit 'int'"),
        (compressed({"num_bits": 4}), "4-bit"),
        (compressed({"symmetric": False}), "asymmetric"),
        (compressed({"strategy": "group", "group_size": 4, "actorder": "group"}), "actorder"),
        (compressed({}, transform_config={"config_groups": {}}), "transform_config"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_other_quantisation_is_refused_by_name(config, named, llama, out):
    models.edit_config(llama, quantization_config=config)
    with pytest.raises(RefusedError, match=named):
        weightferry.convert(llama, out, dtype="bfloat16")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({DOWN + "_scale_inv": None}, DamagedError, f"{DOWN} is float8_e4m3fn"),
        ({DOWN + "_scale_inv": torch.ones(3, 2)}, DamagedError, r"\[3, 2\].*\[3, 3\]"),
        ({DOWN + "_scale_inv": torch.ones(3, 3).char()}, RefusedError, "_scale_inv is int8"),
        ({DOWN: torch.ones(48, 88)}, RefusedError, f"no place: {DOWN}_scale_inv"),
        ({DOWN + "_zero_point": torch.ones(3, 3)}, RefusedError, "is not zero"),
    ],
)
def test_scales_that_do_not_fit_stop_the_run(changes, error, message, blocks, out):
    models.edit_weights(blocks, changes)
    with pytest.raises(error, match=message):
        weightferry.convert(blocks, out, dtype="bfloat16")


def test_codes_without_a_config_are_not_guessed_at(blocks, out):
    models.edit_config(blocks, "quantization_config")
    with pytest.raises(RefusedError, match="quantization_config"):
        weightferry.convert(blocks, out, dtype="bfloat16")


def test_a_config_left_over_from_dequantising_is_dropped(llama, out):
    models.edit_config(llama, quantization_config=RELEASES["blocks"][0])
    assert "quantization_config" in weightferry.convert(llama, out).left_behind[0]
    assert_dequantised(out, models.weights(llama))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_wrote_dequantises_as_it_does(preset, tmp_path, out):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = models.build("llama", **WHOLE_BLOCKS)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    values = dict(model.state_dict())
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(1e-3, 2e-3)
            arguments = module.quantization_scheme.weights
            values[f"{name}.weight"] = quantization.fake_quantize(
                module.weight, module.weight_scale, module.weight_zero_point, arguments
            )
    compressor = ModelCompressor.from_pretrained_model(model, "float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "release")
    compressor.update_config(tmp_path / "release")
    assert models.weights(tmp_path / "release")[DOWN].dtype is torch.float8_e4m3fn

    weightferry.convert(tmp_path / "release", out, dtype="bfloat16")
    for name, tensor in models.weights(out).items():
        assert torch.equal(tensor, values[name]), name


def test_dtype_fp8_is_the_reference_arithmetic_also_at_ragged_edges(tmp_path, out):
    source = models.save(tmp_path / "source", "glm4_moe", hidden_size=201, intermediate_size=301)
    report = weightferry.convert(source, out, dtype="fp8")
    assert any("no multiple of 128" in note for note in report.notes)
    release(source, {}, (128, 128), "_scale_inv")
    assert_same_bytes(source, out)

    weightferry.convert(out, tmp_path / "again", dtype="fp8")
    assert models.contents(tmp_path / "again") == models.contents(out)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("llama_tied", {}),
        ("llama", {"hidden_size": 192, "intermediate_size": 360}),  # it misplaces short blocks
        ("qwen2_moe", {"moe_intermediate_size": 128, "num_experts": 3}),
        ("mixtral", {"num_local_experts": 3}),
        ("deepseek_v3", {"moe_intermediate_size": 128, "head_dim": 6, "num_attention_heads": 8}),
    ],
)
def test_transformers_loads_dtype_fp8(recipe, settings, tmp_path, out, monkeypatch):
    source = models.save(tmp_path / "source", recipe, **WHOLE_BLOCKS | settings)
    weightferry.convert(source, out, dtype="fp8")
    weightferry.convert(out, tmp_path / "wide", dtype="float32")
    # Without a GPU, transformers dequantises as it loads.
    assert models.error(models.logits(out), models.logits(tmp_path / "wide")) < 1e-6

    # With one, it builds FP8 layers. They cannot run here, but they can be loaded.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    stored, loaded = models.weights(out), model.state_dict()
    assert loaded["model.layers.0.self_attn.o_proj.weight"].dtype is torch.float8_e4m3fn
    for name in stored.keys() & loaded.keys():
        assert torch.equal(loaded[name].float(), stored[name].float()), name


def test_dtype_fp8_requantises_other_scales_from_their_exact_values(llama, out):
    values = release(llama, *RELEASES["channel"])
    weightferry.convert(llama, out, dtype="fp8")
    codes, scales = reference.quantised(values[DOWN], (128, 128))
    assert_same_values(models.weights(out)[DOWN], codes)
    assert_same_values(models.weights(out)[DOWN + "_scale_inv"], scales)


def test_dtype_fp8_is_refused_where_no_loader_reads_it(saved, out):
    with pytest.raises(UsageError, match="Only hf"):
        weightferry.convert(saved("llama"), out, "megatron", dtype="fp8")
    with pytest.raises(RefusedError, match="stacked or transposed"):
        weightferry.convert(saved("gpt2"), out, dtype="fp8")


def test_a_scalar_is_cast_and_may_be_infinite(llama, out):
    scalars = {"low": torch.tensor(-torch.inf), "high": torch.tensor(2.5)}
    models.edit_config(llama, model_type="next_month")
    models.edit_weights(llama, scalars)
    weightferry.convert(llama, out, dtype="float16", verify=True)
    for name, scalar in scalars.items():
        assert_same_values(models.weights(out)[name], scalar.half())
