"""peft writes each adapter and runs it unmerged. Our merge must compute the same."""

import json
import shutil

import peft
import pytest
import torch
from support import adapters, family_samples, models
from support import fp8 as reference
from support.lazy import assert_same_values

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

TOLERANCE = 1e-5
UP = "model.layers.1.mlp.up_proj"
STORED_UP = f"base_model.model.{UP}"
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.[02]\..*_proj": 7, f"^{UP}": 3},
    "alpha_pattern": {"layers.1.self_attn.v_proj": 20, "proj": 99, ".*down_proj": 0.5},
}

CASES = {
    "every layer": ("llama", {}),
    "rsLoRA and patterns": ("qwen3", {"use_rslora": True, **PATTERNS}),
    "some layers": ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1, 3]}),
    "biases": ("llama_biases", {"bias": "all"}),
    "fan_in_fan_out": ("gpt2", {"fan_in_fan_out": True}),
    "ends": ("llama", {"target_modules": ENDS}),
    "tied ends": ("llama_tied", {"target_modules": ENDS}),
    "a tied embedding": ("gemma2", {"target_modules": ["embed_tokens", "k_proj"]}),
    "kept tied": ("llama_tied", {"target_modules": ENDS, "ensure_weight_tying": True}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a whole tied head": ("llama_tied", {"modules_to_save": ["lm_head"]}),
    "whole and kept tied": ("llama_tied", {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "more tokens": ("llama", {"modules_to_save": ENDS, "vocab_size": 110}),
    "more tied tokens": ("llama_tied", {"vocab_size": 110}),
    "experts": ("qwen2_moe", {"target_parameters": EXPERTS, "rank_pattern": {"gate_up_proj": 3}}),
    "one matrix of experts": ("mixtral", {"target_parameters": EXPERTS[:1], "target_modules": []}),
    "router": ("mixtral", {"target_parameters": ["mlp.gate.weight"], "target_modules": []}),
    "experts but no dense layer": (
        "glm4_moe",
        {"target_parameters": EXPERTS, "target_modules": []},
    ),
    "gate and up everywhere": (
        "glm4_moe",
        {"target_parameters": EXPERTS[:1], "target_modules": ["gate_proj", "up_proj"]},
    ),
    "latent attention": ("deepseek_v3", {}),
    "transposed experts": (
        "scout_text",
        {"target_modules": ["q_proj"], "target_parameters": [e[4:] for e in EXPERTS]},
    ),
}


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, adapters.train(saved("llama"), folder)


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "lora")


@pytest.mark.parametrize("case", CASES)
def test_the_merge_computes_what_peft_does(case, saved, tmp_path, out):
    recipe, settings = CASES[case]
    base, lora = saved(recipe), tmp_path / "lora"
    expected = adapters.train(base, lora, **settings)
    weightferry.convert(base, out, lora=lora, dtype="float32")
    assert models.error(models.logits(out), expected) < TOLERANCE
    assert models.error(models.logits(base), expected[:, :101]) > 1e-3 or "vocab_size" in settings
    if "kept tied" in case or case == "more tied tokens":
        assert models.config(out)["tie_word_embeddings"]

    if "vocab_size" not in settings and "tied" not in case:
        weightferry.convert(lora, tmp_path / "again", base=base, verify=True)
        assert models.error(adapters.logits(base, tmp_path / "again"), expected) < TOLERANCE


def test_square_experts_are_read_only_where_the_release_is_known(tmp_path, out):
    base = models.save(tmp_path / "base", "qwen3_moe", moe_intermediate_size=24)
    expected = adapters.train(base, tmp_path / "lora", target_parameters=EXPERTS)
    weightferry.convert(base, out, lora=tmp_path / "lora", dtype="float32")
    assert models.error(models.logits(out), expected) < TOLERANCE
    adapters.edit_config(tmp_path / "lora", peft_version="0.18.0")
    with pytest.raises(RefusedError, match="square"):
        weightferry.convert(base, tmp_path / "older", lora=tmp_path / "lora")


def test_older_releases_stored_experts_the_other_way_round(saved, tmp_path, out):
    base, lora = saved("qwen3_moe"), tmp_path / "lora"
    expected = adapters.train(base, lora, target_parameters=EXPERTS)
    stored, changes = adapters.tensors(lora), {}
    for name in (name for name in stored if "experts" in name and "lora_A" in name):
        a, b = stored[name], stored[other := name.replace("lora_A", "lora_B")]
        changes[name] = b.unflatten(1, (-1, 12)).permute(2, 1, 0).flatten(0, 1).contiguous()
        changes[other] = a.unflatten(0, (12, -1)).permute(2, 1, 0).flatten(1, 2).contiguous()
    adapters.edit_tensors(lora, changes)
    adapters.edit_config(lora, peft_version="0.18.0")
    weightferry.convert(base, out, lora=lora, dtype="float32")
    assert models.error(models.logits(out), expected) < TOLERANCE


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "nemo"])
def test_a_merge_is_the_same_on_any_route(to, saved, lora, tmp_path):
    base, layout = saved("llama"), {"tp": 2} if to == "megatron-torch" else {}
    weightferry.convert(base, tmp_path / "direct", lora=lora, threads=1, max_shard_size="9kB")
    weightferry.convert(base, tmp_path / "merged", to, lora=lora, threads=3, **layout)
    weightferry.convert(tmp_path / "merged", tmp_path / "first")
    weightferry.convert(base, tmp_path / "plain", to, **layout)
    weightferry.convert(tmp_path / "plain", tmp_path / "last", lora=lora)
    models.assert_same_weights(tmp_path / "direct", tmp_path / "first")
    models.assert_same_weights(tmp_path / "direct", tmp_path / "last")


@pytest.mark.parametrize("quantised", [False, True], ids=["bfloat16 base", "FP8 base"])
def test_a_merge_rounds_once(quantised, llama, lora, tmp_path):
    name, stored = f"{UP}.weight", adapters.tensors(lora)
    values = models.weights(llama)[name].float()
    if quantised:
        codes, scales = reference.quantised(values, (16, 16))
        values = reference.dequantised(codes, scales, (16, 16))
        models.edit_weights(llama, {name: codes, f"{name}_scale_inv": scales})
        config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
        models.edit_config(llama, quantization_config=config)
        with pytest.raises(RefusedError, match="--dtype bfloat16"):
            weightferry.convert(llama, tmp_path / "kept", lora=lora)

    def merged(dtype):
        weightferry.convert(llama, tmp_path / str(dtype), lora=lora, dtype=dtype, verify=True)
        return models.weights(tmp_path / str(dtype))[name]

    wide = merged("float32")
    b, a = (stored[f"{STORED_UP}.lora_{letter}.weight"] for letter in "BA")
    torch.testing.assert_close(wide, values + b @ a * 1.5, atol=1e-7, rtol=1e-6)
    assert_same_values(merged("bfloat16" if quantised else None), wide.bfloat16())
    assert_same_values(merged("float16"), wide.half())
    assert_same_values(merged("fp8"), reference.quantised(wide, (128, 128))[0])


def test_an_adapter_as_older_releases_saved_it(saved, trained, lora, out):
    stored = {n.replace("model.model.", "model."): t for n, t in adapters.tensors(lora).items()}
    torch.save(stored, lora / "adapter_model.bin")
    (lora / "adapter_model.safetensors").unlink()
    config = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6}, indent=2)
    (lora / "adapter_config.json").write_text(config, "utf-8-sig", newline="\r\n")
    weightferry.convert(saved("llama"), out, lora=lora, dtype="float32")
    assert models.error(models.logits(out), trained[1]) < TOLERANCE


def test_an_older_release_added_its_update_after_gemma_3s_scale(tmp_path, out, monkeypatch):
    base = family_samples.by_name()["gemma3_text"] / "expected_hf"
    monkeypatch.setattr(models, "IDS", [token % 40 for token in models.IDS])
    # This is all that the newer releases have added there.
    monkeypatch.setattr("peft.tuners.lora.layer.Embedding._get_embed_scale", lambda self: None)
    theirs = adapters.train(base, tmp_path / "lora", target_modules=["embed_tokens"])
    adapters.edit_config(tmp_path / "lora", peft_version=None)
    weightferry.convert(base, out, lora=tmp_path / "lora", dtype="float32")
    assert models.error(theirs, models.logits(out, models.IDS)) < TOLERANCE


def test_an_update_of_a_towers_convolution_is_merged(tmp_path, out, monkeypatch):
    base = family_samples.by_name()["glm4v_moe"] / "expected_hf"
    monkeypatch.setattr(models, "IDS", [token % 40 for token in models.IDS])
    adapters.train(base, lora := tmp_path / "lora", target_modules=["patch_embed.proj"])
    weightferry.convert(base, out, lora=lora, dtype="float32")
    theirs = peft.PeftModel.from_pretrained(models.load(base), lora).merge_and_unload()
    ours = models.load(out).model.visual.patch_embed.proj.weight
    torch.testing.assert_close(ours, theirs.model.visual.patch_embed.proj.weight)


def test_the_tokenizer_that_was_trained_with_comes_along(saved, lora, tmp_path, out):
    models.save_tokenizer(lora, pad_token="<pad>")
    weightferry.convert(saved("llama"), out, lora=lora)
    name = "tokenizer_config.json"
    assert models.contents(out)[name] == models.contents(lora)[name]
    models.save_tokenizer(lora, size=120)
    with pytest.raises(RefusedError, match="120 tokens"):
        weightferry.convert(saved("llama"), tmp_path / "more", lora=lora)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"use_dora": True}, RefusedError, "use_dora"),
        ({"peft_type": "IA3"}, RefusedError, "IA3"),
        ({"lora_bias": True}, RefusedError, "lora_bias"),
        ({"alora_invocation_tokens": [3]}, RefusedError, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, RefusedError, "layer_replication"),
        ({"later_config": {"on": 1}}, RefusedError, "later_config"),
        ({"init_lora_weights": "pissa"}, RefusedError, "--accept init_lora_weights"),
        ({"r": 8}, DamagedError, "has rank 4, but .* says 8"),
        ({"lora_alpha": "much"}, DamagedError, "lora_alpha"),
        ({"lora_alpha": float("nan")}, DamagedError, "finite"),
        ({"alpha_pattern": {"(": 1}}, DamagedError, "alpha_pattern"),
        ({"rank_pattern": {"(.*)*x": 1}}, DamagedError, "no repeated group"),
    ],
)
def test_a_config_that_we_cannot_honour_is_named(changes, error, message, saved, lora, out):
    adapters.edit_config(lora, **changes)
    with pytest.raises(error, match=message):
        weightferry.convert(saved("llama"), out, lora=lora)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({f"{STORED_UP}.lora_A.weight": None}, DamagedError, "not the other matrix"),
        ({f"{STORED_UP}.lora_A.weight": torch.ones(4)}, DamagedError, "not matrices"),
        ({f"{STORED_UP}.lora_B.weight": torch.ones(80, 4)}, RefusedError, r"weight is \[88, 48\]"),
        ({"base_model.model.score.weight": torch.ones(2, 48)}, RefusedError, "score.weight"),
        ({"base_model.model.lm_head.weight": torch.ones(110, 48)}, RefusedError, "only one of"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(changes, error, message, saved, lora, out):
    adapters.edit_tensors(lora, changes)
    with pytest.raises(error, match=message):
        weightferry.convert(saved("llama"), out, lora=lora)


def test_an_adapter_that_zero_3_left_empty_names_the_way_out(saved, lora, out):
    adapters.edit_tensors(lora, dict.fromkeys(adapters.tensors(lora), torch.zeros(0)))
    with pytest.raises(DamagedError, match="global_step folder"):
        weightferry.convert(saved("llama"), out, lora=lora)


def test_an_adapter_and_a_model_are_not_mistaken_for_each_other(saved, lora, out):
    with pytest.raises(UsageError, match="is not an adapter"):
        weightferry.convert(saved("llama"), out, lora=saved("llama"))
    with pytest.raises(UsageError, match="PEFT adapter already"):
        weightferry.convert(lora, out)
    with pytest.raises(UsageError, match="only to a PEFT folder"):
        weightferry.convert(lora, out, "megatron", base=saved("llama"))
    with pytest.raises(UsageError, match="only a LoRA adapter"):
        weightferry.diff(lora, lora)
    with pytest.raises(RefusedError, match="no LoRA matrices"):
        weightferry.convert(saved("gpt2"), out, lora=lora)


def test_experts_that_were_trained_whole_are_not_written_where_peft_would_skip_them(
    saved, tmp_path, out
):
    base, adapter = saved("mixtral"), tmp_path / "adapter"
    adapters.train(base, adapter, target_modules=["o_proj"], modules_to_save=["experts"])
    with pytest.raises(weightferry.RefusedError, match="trains experts whole"):
        weightferry.convert(adapter, out, base=base)


def test_an_adapter_keeps_to_the_rope_order_of_its_base(tmp_path, out):
    base = models.save(tmp_path / "base", "deepseek_v3", rope_interleave=False)
    expected = adapters.train(base, lora := tmp_path / "lora")
    weightferry.convert(base, out, lora=lora, dtype="float32")
    assert models.error(models.logits(out), expected) < TOLERANCE
    weightferry.convert(lora, tmp_path / "again", base=base)
    assert models.error(adapters.logits(base, tmp_path / "again"), expected) < TOLERANCE

    weightferry.convert(base, run := tmp_path / "run", "megatron")
    with pytest.raises(RefusedError, match="--accept lora_base"):
        weightferry.convert(run, out, lora=lora, overwrite=True)
    weightferry.convert(run, out, lora=lora, dtype="float32", overwrite=True, accept=["lora_base"])
    assert models.error(models.logits(out), expected) < TOLERANCE
