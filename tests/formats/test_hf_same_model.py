"""Hugging Face folders that could be taken for another model, or that are unusual but sound."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models, samples
from support.runs import as_trained

import weightferry
from weightferry import DamagedError, RefusedError


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        ("llama", "modeling_mine.MineForCausalLM"),
        ("llama", "modeling_llama.LlamaForCausalLM"),  # no Llama release ships code
        ("phi3", "modeling_phi3.MineForCausalLM"),
        ("phi3", "someone/model--modeling_mine.Phi3ForCausalLM"),
    ],
)
def test_code_of_its_own_stops_the_run(copy_of, out, recipe, named):
    models.edit_config(source := copy_of(recipe), auto_map={"AutoModelForCausalLM": named})
    with pytest.raises(RefusedError, match="--accept auto_map"):
        weightferry.convert(source, out, "megatron")
    with pytest.raises(RefusedError, match="--accept auto_map"):
        weightferry.convert_config(source / "config.json")
    weightferry.convert(source, out, accept="auto_map")
    assert models.config(out)["auto_map"] == {"AutoModelForCausalLM": named}


@pytest.mark.parametrize(
    ("recipe", "model_type", "prefix"),
    [
        ("deepseek_v3", "deepseek_v3", "modeling_deepseek.DeepseekV3"),
        ("deepseek_v3", "kimi_k2", "modeling_deepseek.DeepseekV3"),
        ("phi3", "phi3", "modeling_phi3.Phi3"),
        ("phi3", "phi3", "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3"),
    ],
)
def test_the_code_that_releases_ship_needs_no_flag(copy_of, out, recipe, model_type, prefix):
    auto_map = {
        "AutoConfig": prefix.replace("modeling", "configuration") + "Config",
        "AutoModel": prefix + "Model",
        "AutoModelForCausalLM": prefix + "ForCausalLM",
        "AutoTokenizer": "Xenova/gpt-4o",
    }
    models.edit_config(source := copy_of(recipe), auto_map=auto_map, model_type=model_type)
    weightferry.convert(source, out)
    assert models.config(out)["auto_map"] == auto_map


def test_an_auto_map_that_is_set_to_null_leaves_a_config_that_loads(saved, llama, out):
    models.edit_config(llama, auto_map={"AutoModel": "modeling_mine.Mine"})
    weightferry.convert(llama, out, set={"auto_map": None})
    assert models.settings(out) == models.settings(saved("llama"))


def _smollm3(folder, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 128}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 1)
    config = transformers.SmolLM3Config(num_attention_heads=4, **sizes, **ids, **settings)
    transformers.SmolLM3ForCausalLM(config).save_pretrained(folder)
    return folder


def test_layers_without_rope_are_not_lost_to_a_corrected_model_type(tmp_path, out):
    source, as_llama = _smollm3(tmp_path / "source"), {"model_type": "llama"}
    with pytest.raises(RefusedError, match="--accept no_rope_layers"):
        weightferry.convert(source, out, set=as_llama)
    weightferry.convert(source, out, set=as_llama, accept="no_rope_layers")
    assert "no_rope_layers" not in models.config(out)


def test_a_known_class_does_not_become_another_whose_code_differs(saved, out):
    with pytest.raises(RefusedError, match=r"saved for gemma.*--accept model_type"):
        weightferry.convert(saved("gemma"), out, set={"model_type": "llama"})
    weightferry.convert(saved("gemma"), out, set={"model_type": "llama"}, accept="model_type")
    assert models.config(out)["model_type"] == "llama"


def test_a_corrected_model_type_needs_no_more_where_the_model_is_the_same(tmp_path, out):
    source = _smollm3(tmp_path / "source", no_rope_layers=[1] * 4)
    models.edit_config(source, sliding_window=2, run_name="first", hidden_dropout=0.1)
    weightferry.convert(source, out, set={"model_type": "llama"})
    assert models.config(out)["run_name"] == "first"
    assert "sliding_window" not in models.config(out)
    assert models.error(models.logits(out), models.logits(source)) < 1e-6


@pytest.mark.parametrize(
    "setting",
    [
        {"scale_emb": 12},
        {"dim_model_base": 256},
        {"clip_qkv": 8.0},
        {"logit_scale": 0.0625},
        {"residual_multiplier": 0.22},
        {"final_logit_softcapping": 30.0},
        {"sliding_window": 4},
        {"use_parallel_residual": True},
        {"use_rope": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "other_class", [{"model_type": "other"}, {"architectures": ["OtherForCausalLM"]}], ids=str
)
def test_a_setting_of_another_class_stops_the_run_by_name(llama, other_class, setting):
    models.edit_config(llama, **other_class, **setting)
    with pytest.raises(RefusedError, match=f"--accept {next(iter(setting))}"):
        weightferry.open(llama, set={"model_type": "llama"})


def test_a_key_that_one_class_ignores_is_not_handed_to_a_class_that_heeds_it(llama, out):
    models.edit_config(llama, layer_types=["sliding_attention"] * 4, sliding_window=2)
    weightferry.convert(llama, out, model="mistral")
    assert models.config(out)["sliding_window"] is None
    assert "layer_types" not in models.config(out)


def _run_with_yarn(llama, run, length):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    parameters = yarn | {"rope_theta": 100.0}
    models.edit_config(llama, rope_parameters=parameters, max_position_embeddings=length)
    weightferry.convert(llama, run, "megatron")
    (run / "release/weightferry.json").unlink()
    return run


def test_yarn_is_written_with_the_length_that_transformers_4_needs(
    llama, tmp_path, out, transformers_4
):
    weightferry.convert(_run_with_yarn(llama, tmp_path / "run", 16), out, verify=True)
    assert models.config(out)["max_position_embeddings"] == 32
    found = transformers_4("logits", folder=out, ids=models.IDS)
    assert models.error(found, models.logits(llama)) < 1e-5


def test_a_length_beyond_that_of_yarn_is_not_cut_without_the_users_word(llama, tmp_path, out):
    run = _run_with_yarn(llama, tmp_path / "run", 64)
    with pytest.raises(RefusedError, match="--set max_position_embeddings=32"):
        weightferry.convert(run, out)
    weightferry.convert(run, out, accept="max_position_embeddings")
    assert models.config(out)["max_position_embeddings"] == 64


@pytest.mark.parametrize("name", ["wrapper_inside_names", "index_with_overlay"])
def test_the_samples_from_users_reports(name, out):
    sample = samples.folders("forks")[name]
    weightferry.convert(sample / "checkpoint", out)
    models.assert_same_weights(out, sample / "expected_hf")


@pytest.mark.parametrize(
    "wrapper", ["_orig_mod", "_fsdp_wrapped_module._checkpoint_wrapped_module", "module"]
)
def test_wrappers_around_some_modules_only(saved, llama, out, wrapper):
    weights = models.weights(llama)
    renamed = {name.replace(".1.mlp.", f".1.{wrapper}.mlp."): t for name, t in weights.items()}
    models.edit_weights(llama, dict.fromkeys(weights) | renamed)
    weightferry.convert(llama, out)
    models.assert_same_weights(out, saved("llama"))


def test_a_tensor_both_with_and_without_a_wrapper_is_named(llama):
    models.edit_weights(llama, {"model._orig_mod.norm.weight": torch.ones(48)})
    with pytest.raises(DamagedError, match=r"both .*_orig_mod\.norm\.weight"):
        weightferry.open(llama)


def _save_adapter(base, folder):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(models.load(base), settings).save_pretrained(folder)


def test_an_adapter_beside_the_model_has_two_readings(saved, llama, tmp_path, out):
    _save_adapter(llama, llama)
    with pytest.raises(RefusedError, match=r"--lora .*--accept adapter_config"):
        weightferry.convert(llama, out)
    weightferry.convert(llama, out, accept="adapter_config")
    models.assert_same_weights(out, saved("llama"))
    weightferry.convert(llama, merged := tmp_path / "merged", lora=llama, dtype="float32")
    as_loaded = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    expected = as_loaded(torch.tensor([models.IDS])).logits[0].detach().numpy()
    assert (
        models.error(models.logits(merged), expected)
        < 1e-5
        < models.error(models.logits(out), expected)
    )


def test_wrappers_in_an_adapter(saved, tmp_path, out):
    _save_adapter(saved("llama"), adapter := tmp_path / "adapter")
    weightferry.convert(saved("llama"), expected := tmp_path / "expected", lora=adapter)
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    inner = "._checkpoint_wrapped_module.self_attn."
    save_file({"_orig_mod." + n.replace(".self_attn.", inner): t for n, t in tensors.items()}, file)
    weightferry.convert(saved("llama"), out, lora=adapter)
    models.assert_same_weights(out, expected)


@pytest.mark.parametrize("overlay", ["a-fix.safetensors", "z-fix.safetensors"])
def test_the_index_decides_whichever_file_sorts_last(llama, out, overlay):
    name, fixed = "model.norm.weight", torch.full((48,), 3.0, dtype=torch.bfloat16)
    places = dict.fromkeys(models.weights(llama), "main.safetensors") | {name: overlay}
    (llama / "model.safetensors").rename(llama / "main.safetensors")
    save_file({name: fixed}, llama / overlay)
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    report = weightferry.convert(llama, out)
    assert torch.equal(models.weights(out)[name], fixed)
    assert f"{name} in main.safetensors" in report.left_behind[0]


def test_the_weight_file_that_the_config_names_is_the_one_read(llama, out):
    save_file({n: 2 * t for n, t in models.weights(llama).items()}, llama / "ema.safetensors")
    models.edit_config(llama, transformers_weights="ema.safetensors")
    weightferry.convert(llama, out)
    assert models.error(models.logits(out), models.logits(llama)) == 0


def _retyped(value, how):
    if isinstance(value, dict):
        return {key: _retyped(item, how) for key, item in value.items()}
    if isinstance(value, list):
        return [_retyped(item, how) for item in value]
    return how(value) if isinstance(value, int | float) else value


RETYPINGS = {
    "floats": lambda value: value if isinstance(value, bool) else float(value),
    "integers": lambda value: int(value) if value == int(value) else value,
    "text": json.dumps,
}


@pytest.mark.parametrize("how", RETYPINGS)
@pytest.mark.parametrize("recipe", [*models.RECIPES, *models.MORE_RECIPES])
def test_numbers_of_another_type_are_written_as_transformers_wants_them(
    recipe, how, saved, tmp_path, out
):
    config = _retyped(models.config(saved(recipe)), RETYPINGS[how])
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    for folder, source in (out, file), (tmp_path / "clean", saved(recipe) / "config.json"):
        folder.mkdir()
        (folder / "config.json").write_text(weightferry.convert_config(source).text)
    found, expected = models.settings(out), models.settings(tmp_path / "clean")
    fields = transformers.AutoConfig.for_model(expected["model_type"]).to_dict().keys() & expected
    assert {key: found[key] for key in fields} == {key: expected[key] for key in fields}


def test_nulls_that_transformers_rejects_are_not_passed_on(saved, copy_of, out):
    nulls = dict.fromkeys(("use_cache", "attention_dropout", "decoder_sparse_step"))
    models.edit_config(source := copy_of("qwen3_moe"), **nulls)
    weightferry.convert(source, out)
    assert models.settings(out) == models.settings(saved("qwen3_moe"))


def test_a_null_size_of_latent_attention_is_named(copy_of):
    models.edit_config(source := copy_of("deepseek_v3"), qk_rope_head_dim=None)
    with pytest.raises(DamagedError, match="qk_rope_head_dim"):
        weightferry.open(source)


def test_a_token_id_that_is_no_whole_number_is_named(llama, out):
    models.edit_config(llama, bos_token_id=2.5)
    with pytest.raises(DamagedError, match="--set bos_token_id="):
        weightferry.convert(llama, out)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            "deepseek_v3",
            {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        ),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_a_config_has_what_sglang_reads_without_a_default(saved, out, recipe, expected):
    assert expected.keys().isdisjoint(models.config(saved(recipe)))
    weightferry.convert(saved(recipe), out)
    assert expected.items() <= models.config(out).items()


@pytest.mark.parametrize("factor", [4.0, 8.0])
def test_kimis_own_code_finds_the_keys_that_it_reads(factor, copy_of, tmp_path, out):
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    models.edit_config(base := copy_of("deepseek_v3"), "rope_parameters", rope_scaling=scaling)
    models.edit_config(base, model_type="kimi_k2", auto_map=code)
    trained = {"rope_scaling": scaling | {"factor": factor}}
    weightferry.convert(base, run := tmp_path / "run", "megatron", set=trained)
    report = weightferry.convert(as_trained(run), out, base=base, vocab_size=110)
    assert models.config(out)["rope_scaling"].items() >= trained["rope_scaling"].items()
    assert "kimi_k2" not in transformers.CONFIG_MAPPING
    assert "trust_remote_code=True" in report.how_to_load


def test_windows_that_transformers_4_would_misread_stop_an_export(tmp_path, out, transformers_4):
    windows = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
    source = models.save(tmp_path / "model", "qwen2_moe", **windows)
    weightferry.convert(source, run := tmp_path / "run", "megatron")
    with pytest.raises(RefusedError, match=r"4\.53.*--accept sliding_window"):
        weightferry.convert(as_trained(run), out)
    weightferry.convert(run, out, accept=["sliding_window"])
    assert models.error(models.logits(out), models.logits(source)) < 1e-6
    in_4 = transformers_4("logits", folder=out, ids=models.IDS)
    assert models.error(in_4, models.logits(source)) > 0.01
