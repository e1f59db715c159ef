"""What Gemma's configs and Megatron-Bridge's classes for it state in ways of their own."""

import json
import shutil

import pytest
import yaml
from support import family_samples

import weightferry

SAMPLES = family_samples.by_name()
_QK_NORMS = ["*.q_norm.*", "*.k_norm.*"]


def edited(name, folder, *removed, **changes):
    shutil.copytree(SAMPLES[name] / "expected_hf", folder)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


def assert_same_model(first, second):
    found = weightferry.diff(first, second)
    assert (found.settings, found.weights) == ([], [])
    assert found.layers


@pytest.fixture
def gemma2(tmp_path):
    """Gemma 3 without its norms on queries and keys."""
    only_in_3 = "rope_local_base_freq", "rope_scaling", "sliding_window_pattern"
    names = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
    source = edited("gemma3_text", tmp_path / "edited", *only_in_3, **names)
    weightferry.convert(source, tmp_path / "gemma2", drop=_QK_NORMS)
    return tmp_path / "gemma2"


def as_after_training(source, run, change):
    """A run has no record of ours. `change` edits the model's settings in place."""
    weightferry.convert(source, run, "megatron")
    (run / "release/weightferry.json").unlink()
    file = run / "release/run_config.yaml"
    config = yaml.safe_load(file.read_text())
    change(config["model"])
    file.write_text(yaml.safe_dump(config))
    return run


def test_gemma_2_as_bridge_0_6_describes_it(gemma2, tmp_path):
    def change(model):
        package = "megatron.bridge.models.gemma.gemma2_provider"
        for key in ("global_head_dim", "global_rotary_percent", "window_attn_skip_freq"):
            del model[key]
        model["_target_"] = f"{package}.Gemma2ModelProvider"
        model["transformer_layer_spec"] = {"_target_": f"{package}.gemma2_layer_spec"}
        model.update(rotary_base=50000.0, softmax_scale=None, query_pre_attn_scalar=20)

    assert_same_model(gemma2, as_after_training(gemma2, tmp_path / "run", change))


def test_gemma_2_with_its_layers_as_bridge_saves_them_again(gemma2, tmp_path):
    def change(model):
        parts = model["transformer_layer_spec"]["submodules"]
        parts["mlp"] = {"_target_": "megatron.core.transformer.mlp.MLP.as_mlp_submodule"}
        parts["input_layernorm"] = {"_target_": "megatron.core.transformer.identity_op.IdentityOp"}
        parts["sharded_state_dict_keys_map"] = {}

    assert_same_model(gemma2, as_after_training(gemma2, tmp_path / "run", change))


def test_layers_with_other_attention_are_not_taken_for_gemma_2(gemma2, tmp_path, out):
    def change(model):
        parts = model["transformer_layer_spec"]["submodules"]
        parts["self_attention"]["module"]["_target_"] = "mine.Attention"
        model["rotary_base"] = 50000.0

    with pytest.raises(weightferry.RefusedError, match="transformer_layer_spec"):
        weightferry.convert(as_after_training(gemma2, tmp_path / "run", change), out)


def test_an_empty_list_of_windows_is_named(tmp_path, out):
    source = SAMPLES["gemma4_text"] / "expected_hf"
    run = as_after_training(source, tmp_path / "run", lambda m: m.update(window_attn_skip_freq=[]))
    with pytest.raises(weightferry.DamagedError, match="window_attn_skip_freq is"):
        weightferry.convert(run, out)


def test_the_call_corrects_the_epsilon_only_where_bridge_has_another(tmp_path):
    for eps, is_corrected in ((1e-6, True), (1e-5, False)):
        source = edited("gemma3_text", tmp_path / str(eps), rms_norm_eps=eps)
        call = weightferry.convert(source, tmp_path / f"{eps}-out", "megatron").how_to_load
        assert (f"'eps', {eps}" in call) == is_corrected


def test_gemma_4_with_a_tower_takes_its_stop_token_from_the_tokenizer(out):
    weightferry.convert(SAMPLES["gemma4"] / "checkpoint", out)
    text = json.loads((out / "config.json").read_text())["text_config"]
    assert (text["bos_token_id"], text["eos_token_id"]) == (1, 2)


def test_the_global_sizes_as_transformers_saves_them(tmp_path):
    sizes = {"head_dim": 24, "num_key_value_heads": 1}
    older = "global_head_dim", "num_global_key_value_heads"
    source = edited(
        "gemma4_text", tmp_path / "a", *older, per_layer_config={"2": sizes, "5": sizes}
    )
    assert_same_model(SAMPLES["gemma4_text"] / "expected_hf", source)


PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 1e4, "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("name", "changes", "feature"),
    [
        ("gemma3_text", {"rope_scaling": YARN}, "rope_scaling"),
        ("gemma3_text", {"final_logit_softcapping": 9.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"rope_parameters": {"full_attention": PROPORTIONAL}}, "rope_scaling"),
        ("gemma4_text_per_layer", {"hidden_activation": "silu"}, "hidden_act"),
    ],
)
def test_what_bridge_would_ignore_stops_the_run(name, changes, feature, tmp_path, out):
    source = edited(name, tmp_path / "source", **changes)
    weightferry.convert(source, tmp_path / "copy")
    with pytest.raises(weightferry.RefusedError, match=feature):
        weightferry.convert(source, out, "megatron")
