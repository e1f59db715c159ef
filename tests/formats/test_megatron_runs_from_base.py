"""verl, ms-swift 4 and slime with Bridge build their model from its Hugging Face config."""

import shutil

import pytest
import torch
import yaml
from support import family_samples, fork_runs, models, samples
from support.fork_runs import SLIME, SWIFT

import weightferry
from weightferry import RefusedError
from weightferry.model.compare import real_differences
from weightferry.model.rope import LinearScaling


def original(name):
    return family_samples.by_name()[name] / "expected_hf"


def changes(run, model, **options):
    found, theirs = weightferry.open(run, **options), weightferry.open(model).architecture
    ours = found.architecture.replace(vocab_size=theirs.vocab_size)
    names = set(real_differences(ours, theirs)) - {"rope_interleaved"}
    return {name: getattr(ours, name) for name in names}


@pytest.mark.parametrize("name", ["llama_3", "gpt_oss", "qwen3_next", "nemotron_h"])
def test_the_base_wins_whole_where_slime_had_bridge_build_the_model(name, saved, tmp_path, out):
    base = saved(name) if name == "llama_3" else original(name)
    unused = {"hidden_size": 8, "spec": ["my", "spec"], "use_rope_scaling": True}
    unused |= {"rope_scaling_factor": 2.0, "window_size": (128, 0), "glu_linear_offset": 1.0}
    run = fork_runs.with_args(base, tmp_path / "run", SLIME | unused)
    with pytest.raises(RefusedError, match="Pass --base"):
        weightferry.open(run)
    weightferry.convert(run, out, base=base, dtype="float32")
    assert not changes(out, base)
    ids = [token % 50 for token in models.IDS]
    assert models.error(models.logits(out, ids), models.logits(base, ids)) < 0.02  # norms round


def test_the_gated_norm_is_centred_unless_ms_swift_built_it(tmp_path):
    base = original("qwen3_next")
    actor = fork_runs.of_verl(base, tmp_path / "actor", {})
    assert weightferry.open(actor).architecture.zero_centered_gated_norm
    run = fork_runs.with_args(base, tmp_path / "run", SWIFT)
    assert not weightferry.open(run, base=base).architecture.zero_centered_gated_norm


@pytest.mark.parametrize(
    ("fields", "features"),
    [
        ({"moe_router_bias_update_rate": 0.0, "persist_layer_norm": True, "qk_clip": True}, {}),
        ({"softmax_type": "vanilla", "moe_router_padding_for_quantization": True}, {}),
        ({"moe_apply_probs_on_input": True}, {"router_scales_input": True}),
        ({"moe_router_topk": 2, "rotary_base": 5}, {"num_experts_per_tok": 2, "rope_theta": 5}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": LinearScaling(2.0)}),
    ],
)
def test_ms_swifts_extra_fields_are_read_like_any_other(fields, features, saved, tmp_path):
    base = saved("qwen3_moe")
    run = fork_runs.with_args(base, tmp_path / "run", SWIFT | {"megatron_extra_kwargs": fields})
    assert changes(run, base, base=base) == features


@pytest.mark.parametrize("key", ["moe_expert_capacity_factor", "my_logit_scale"])
def test_a_field_that_cannot_be_carried_stops_the_run(key, saved, tmp_path):
    base = saved("qwen3_moe")
    run = fork_runs.with_args(base, tmp_path / "run", SWIFT | {"megatron_extra_kwargs": {key: 2}})
    actors = [
        fork_runs.of_verl(base, tmp_path / f"actor{exported}", {key: 2}, exported=exported)
        for exported in (False, True)
    ]
    for source, options in [(run, {"base": base}), *((actor, {}) for actor in actors)]:
        with pytest.raises(RefusedError, match=f"--accept {key}"):
            weightferry.open(source, **options)


def test_the_rows_of_tokens_that_ms_swift_added_are_kept(tmp_path, out):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 128}
    grown = models.save(tmp_path / "grown", "llama", **sizes)
    base = shutil.copytree(grown, tmp_path / "base")
    models.edit_config(base, vocab_size=101)
    for file in base.glob("token*"):
        file.unlink()
    run = fork_runs.with_args(grown, tmp_path / "run", SWIFT | {"new_special_tokens": ["<a>"]})
    weightferry.convert(run, out, base=base)
    models.assert_same_weights(out, grown)
    with pytest.raises(RefusedError, match="added <a> to its tokenizer"):
        weightferry.open(run, base=grown)


def test_verls_override_is_what_the_export_computes(tmp_path, out):
    base = models.save(tmp_path / "base", "qwen3_moe", dtype=torch.float32)
    fields = {"moe_router_pre_softmax": True, "moe_router_topk": 2}
    weightferry.convert(fork_runs.of_verl(base, tmp_path / "actor", fields), out)
    assert changes(out, base) == {"norm_topk_prob": False, "num_experts_per_tok": 2}
    with pytest.raises(RefusedError, match="--set norm_topk_prob=false"):
        weightferry.open(fork_runs.of_verl(base, tmp_path / "exported", fields, exported=True))


def _as_verl_saves(config):
    """It leaves out functions."""
    fields = config.pop("transformer", {}) | config
    return {key: value for key, value in fields.items() if not isinstance(value, dict)}


_BRIDGE_SAMPLES = family_samples.by_name() | {
    name: folder for name, folder in samples.folders("megatron").items() if "bridge" in name
}


@pytest.mark.parametrize("name", _BRIDGE_SAMPLES)
def test_the_config_that_bridge_derives_from_the_base_needs_no_flag(name, tmp_path):
    sample = _BRIDGE_SAMPLES[name]
    if not (files := list(sample.glob("checkpoint/*/run_config.yaml"))):
        pytest.skip("Bridge did not write it")
    fields = _as_verl_saves(yaml.safe_load(files[0].read_text())["model"])
    actor = fork_runs.of_verl(sample / "expected_hf", tmp_path / "actor", fields, exported=True)
    assert not weightferry.open(actor).refusals


def test_the_config_of_verls_own_converter_needs_no_flag(tmp_path):
    """With the names of megatron-core 0.13, whose latent attention has its own length."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    scaling = yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}
    base = models.save(tmp_path / "base", "deepseek_v3", rope_scaling=scaling)
    fields = {"max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    fields |= {"kv_lora_rank": models.config(base)["kv_lora_rank"]}
    fields |= {"moe_router_pre_softmax": True, "window_size": None, "softmax_scale": None}
    fields |= {"params_dtype": "torch.bfloat16", "bias_activation_fusion": True}
    assert not changes(fork_runs.of_verl(base, tmp_path / "actor", fields), base)
