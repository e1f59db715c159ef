"""Every setting of a Megatron run is carried, stops the run, or is known to have no effect."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from judges import Judge
from support import models, samples
from support.runs import advised_settings, as_trained, copy_sample, edit_args, saved_args

import weightferry
from weightferry import RefusedError
from weightferry.dialects.megatron.settings import arguments, forks, model_config, no_effect
from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.unknown_settings import speaks_of_function
from weightferry.model.rope import LinearScaling, Llama3Scaling, YarnScaling

DATA = Path(__file__).parents[1] / "data"
# The names and defaults in each fork's argument parser. A computed default is null here.
FORK_ARGUMENTS = json.loads((DATA / "fork_arguments.json").read_text())
LLAMA3 = Llama3Scaling(8.0, 1.0, 4.0, 8192)


@pytest.fixture
def run(tmp_path):
    """A Llama that Megatron 0.9 trained."""
    return copy_sample("scaling_only_in_code", tmp_path / "run")


@pytest.fixture
def legacy_run(tmp_path, run):
    weightferry.convert(run, tmp_path / "legacy", "megatron-legacy", set={"rope_theta": 10000})
    (tmp_path / "legacy/release/weightferry.json").unlink()
    return edit_args(tmp_path / "legacy", micro_batch_size=1)


@pytest.fixture
def expert_run(saved, tmp_path):
    weightferry.convert(saved("mixtral"), tmp_path / "experts", "megatron-torch")
    return as_trained(tmp_path / "experts")


def architecture(run, **options):
    return weightferry.open(run, **options).architecture


@pytest.fixture(scope="module")
def installed():
    with Judge("megatron_settings") as judge:
        return {"arguments": judge("argument_defaults"), "fields": judge("field_defaults")}


@pytest.fixture(scope="module")
def keys_that_are_read(saved):
    """Those that the tables ask for, over models that between them have every feature."""
    keys = set()
    recipes = "gpt2", "llama_3", "mistral", "mixtral", "deepseek_v3"
    for a in (architecture(saved(recipe)) for recipe in recipes):
        for table in (arguments.TABLE, model_config.NEMO_TABLE):
            for changes in (
                {},
                {"position_embedding_type": "yarn", "rope_scaling_type": "yarn"},
                {"bias_gelu_fusion": False, "bias_activation_fusion": False},
            ):
                cfg = TypedConfig(table.write(a) | changes, "test")
                table.architecture(cfg, vocab_size=1)
                keys |= cfg.corrections.known
    return keys


def test_every_setting_of_the_installed_release_is_classified(installed, keys_that_are_read):
    # A new name goes into this file only after a look at what Megatron does with it.
    irrelevant = set((DATA / "megatron_irrelevant.txt").read_text().split())
    assert not list(filter(speaks_of_function, irrelevant))  # those belong in `no_effect`
    names = {*installed["arguments"], *installed["fields"]}
    assert len(names) > 900
    assert not sorted(names - keys_that_are_read - no_effect.NAMES - irrelevant)


def test_what_is_listed_as_read_when_needed_is_read(keys_that_are_read):
    assert not set(no_effect.READ_WHEN_NEEDED.split()) - keys_that_are_read


def test_the_installed_defaults_need_no_flag(installed, expert_run):
    before = architecture(expert_run)
    edit_args(expert_run, **installed["arguments"] | saved_args(expert_run))
    assert architecture(expert_run) == before


@pytest.mark.parametrize("fork", FORK_ARGUMENTS)
def test_a_forks_whole_argument_list_needs_no_flag(fork, run, expert_run):
    for checkpoint in (run, expert_run):
        before, own = architecture(checkpoint), saved_args(checkpoint)
        # The flags that describe the model and its ranks are the user's. The rest are the fork's.
        given = {*arguments.TABLE.write(before), "norm_epsilon", "num_experts"}
        defaults = {
            key: value
            for key, value in FORK_ARGUMENTS[fork].items()
            if key not in own or (value is not None and key not in given and "_size" not in key)
        }
        if fork.startswith("Megatron-DeepSpeed"):  # which has no rotary_base
            defaults["rope_theta"] = before.rope_theta
        if checkpoint is expert_run:  # our outputs have this value under both of its names
            defaults.pop("encoder_num_layers", None)
        assert architecture(edit_args(checkpoint, **defaults)) == before


@pytest.mark.parametrize("fork", ["ms-swift v4.0.4", "ms-swift v4.5.2"])
def test_ms_swift_4_needs_only_its_base(fork, tmp_path):
    run = copy_sample("ms_swift_args_without_sizes", tmp_path / "run")
    base = samples.folders("forks")["ms_swift_args_without_sizes"] / "expected_hf"
    edit_args(run, **FORK_ARGUMENTS[fork] | saved_args(run))
    with pytest.raises(weightferry.DamagedError, match="pass --base"):
        weightferry.open(run)
    assert architecture(run, base=base) == architecture(base)
    edit_args(run, rope_scaling={"type": "linear", "factor": 2})
    assert architecture(run, base=base).rope_scaling == LinearScaling(2.0)
    edit_args(run, megatron_extra_kwargs={"rotary_base": 5})
    assert architecture(run, base=base).rope_theta == 5


@pytest.mark.parametrize(
    ("changes", "features"),
    [
        ({"rotary_base": 10000, "rope_theta": 7e5}, {"rope_theta": 7e5}),
        ({"rope_theta": 1e4, "compress_rope_theta": 4e4}, {"rope_theta": 5e5}),
        ({"vocab_size": -1, "num_experts": [1]}, {"num_experts": 0}),
        ({"group_query_attention": False, "num_key_value_heads": 2}, {"num_key_value_heads": 2}),
        ({"rope_scaling": '{"type": "linear", "factor": 4}'}, {"rope_scaling": LinearScaling(4.0)}),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
            {"rope_scaling": YarnScaling(4.0, 64)},
        ),
        (
            {
                "rope_scaling_type": "yarn",
                "rope_scaling_factor": 4,
                "rope_scaling_beta_fast": 16,
                "rope_scaling_original_max_position_embeddings": 32,
            },
            {"rope_scaling": YarnScaling(4.0, 32, beta_fast=16.0)},
        ),
        (
            {"use_llama2_rotary_position_embeddings": True, "rotary_scale_factor": 2},
            {"rope_scaling": LinearScaling(2.0)},
        ),
        ({"partial_rotary_factor": 0.4}, {"partial_rotary_factor": 0.4}),
        ({"sliding_window": 32, "rope_scaling_type": None}, {"sliding_window": 32}),
        ({"sliding_window": 8, "rope_scaling_type": None}, {"sliding_window": 9}),
        (
            {"scale_emb": 12, "scale_depth": 1.5, "dim_model_base": 10},
            {"embedding_scale": 12, "residual_scale": 0.75, "logit_scale": 0.25},
        ),
        (
            {"gelu_tanh": True, "add_rmsnorm_offset": True, "query_pre_attn_scalar": 16},
            {"hidden_act": "gelu_tanh", "zero_centered_norms": True, "attention_scale": 0.25},
        ),
        ({"output_logit_softcapping": 30}, {"final_logit_softcapping": 30}),
        ({"export_qk_l2_norm": True}, {"qk_l2_norm_layers": (0, 1, 2, 3)}),
        ({"spec": forks.PLAIN_SPEC}, {"num_hidden_layers": 4}),
    ],
)
def test_a_forks_spelling_is_carried(changes, features, run):
    found = architecture(edit_args(run, **changes))
    assert {name: getattr(found, name) for name in features} == features


def test_mindspeeds_routing_is_carried(expert_run):
    size = architecture(expert_run).moe_intermediate_size
    edit_args(expert_run, moe_ffn_hidden_size=None, ffn_hidden_size=8, moe_intermediate_size=size)
    edit_args(expert_run, moe_router_load_balancing_type="softmax_topk", norm_topk_prob=False)
    assert not architecture(expert_run).norm_topk_prob
    edit_args(expert_run, moe_router_load_balancing_type="none", routed_scaling_factor=2.5)
    assert architecture(expert_run).routed_scaling_factor == 2.5


def test_mindspeeds_limit_on_earlier_tokens_stops_only_where_it_acts(expert_run):
    edit_args(expert_run, seq_length=64, sparse_mode=0, pre_tockens=65536)
    assert architecture(expert_run).sliding_window is None
    edit_args(expert_run, pre_tockens=16)
    with pytest.raises(RefusedError, match="--accept pre_tockens"):
        architecture(expert_run)


def test_pais_own_rope_type_does_not_pass_for_a_later_release(saved, out):
    weightferry.convert(saved("deepseek_v3"), out, "megatron-torch")
    edit_args(as_trained(out), "original_max_position_embeddings", patch_tokenizer_type="Any")

    def extended_length():
        return architecture(out).rope_scaling.original_max_position_embeddings

    assert extended_length() == architecture(out).max_position_embeddings
    edit_args(out, "mscale", "mscale_all_dim")  # its own class, on megatron-core 0.10
    assert (extended_length(), architecture(out).rope_scaling.mscale) == (4096, 0.707)
    edit_args(out, cache_mla_latents=False, mscale=1.0, original_max_position_embeddings=32)
    assert extended_length() == 32


def test_transformer_engines_gelu_is_the_approximate_one(saved, out):
    weightferry.convert(saved("gpt2"), out, "megatron-torch")
    edit_args(as_trained(out), bias_gelu_fusion=False)
    assert architecture(out).hidden_act == "gelu"
    assert architecture(edit_args(out, use_te_activation_func=True)).hidden_act == "gelu_tanh"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("moe_expert_capacity_factor", 1.0),
        ("moe_mlp_glu_interleave_size", 32),
        ("moe_router_load_balancing_type", "sparsemixer_topk"),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 2}),
        ("rope_scaling_type", "longrope"),
        ("dynamic_factor", 2.0),
        ("post_self_attn_layernorm", True),
        ("use_gated_attention", True),
        ("attention_multiplier", 1.0),
        ("residual_scale_factor", 0.2),
        ("lm_head_cap", 30),
        ("clip_qkv", 8),
        ("use_logn_attn", True),
        ("local_window", 512),
        ("hidden_activation", "xielu"),
        ("router_temperature", 0.5),
        ("enable_mla_scale_q_lora", True),
        ("logit_divisor", 4),
        ("local_attention_size", 512),
        ("scoring_func", "sigmoid"),
        ("rope_scaling_factor", 4.0),
        ("rope_factor", 4.0),
        ("yarn_scaling_factor", 4.0),
        ("activation", "relu"),
        ("scale_positional_embedding", True),
        ("custom_model_provider_path", "my.provider"),
        ("use_rope", False),
        ("scale_attn_weights", False),
        ("parallel_block", True),
        ("layer_types", ["sliding_attention"]),
        ("lm_head_temperature", 2.0),
        ("router_type", "expert_choice"),
        ("moe_topk", 1),
        ("moe_use_sinkhorn", True),
    ],
)
def test_a_setting_that_changes_the_function_stops_the_run_by_name(key, value, expert_run):
    edit_args(expert_run, **{key: value})
    with pytest.raises(RefusedError, match=f"--accept {key}"):
        weightferry.open(expert_run)
    assert f"Accepted {key}" in "".join(weightferry.open(expert_run, accept=[key]).notes)
    assert not weightferry.open(expert_run, set={key: None}).refusals


def test_unknown_settings_that_are_off_or_about_training_need_no_flag(run):
    off = {"my_rope_kind": "none", "my_softcap": 0.0, "my_multiplier": 1.0, "my_window": -1}
    training = ["grad_norm_window", "my_loss_scale", "log_router_stats", "reward_scaling"]
    training += ["clip_norm", "shuffle_window", "distill_topk", "data_sliding_window", "ema_scale"]
    servers = {"hf_checkpoint": "base", "router_policy": "cache_aware", "sglang_swa_ratio": 0.8}
    off |= {"use_rope": True, "scale_attn_weights": True, "parallel_block": False}
    edit_args(run, **off, **dict.fromkeys(training, 3), **servers)
    assert not weightferry.open(run).refusals


def test_a_second_rope_base_inside_the_scaling_has_two_readings(run):
    scaling = {"rope_type": "linear", "factor": 2.0}
    edit_args(run, rope_scaling=scaling | {"rope_theta": 500000})
    assert architecture(run).rope_scaling == LinearScaling(2.0)
    edit_args(run, rope_scaling=scaling | {"rope_theta": 7})
    with pytest.raises(weightferry.DamagedError, match="--set rope_theta=VALUE"):
        weightferry.open(run)
    assert architecture(run, set={"rope_theta": 7}).rope_theta == 7


def test_0_21_saves_interleaved_experts_in_the_usual_order(expert_run):
    edit_args(expert_run, moe_mlp_glu_interleave_size=32, moe_num_hash_layers=0)
    assert not weightferry.open(expert_run).refusals


@pytest.mark.parametrize(
    ("to", "file", "section"),
    [("megatron", "release/run_config.yaml", "model"), ("nemo", "context/model.yaml", "config")],
)
def test_an_unknown_field_of_a_model_config_stops_the_run(to, file, section, saved, out):
    weightferry.convert(saved("llama"), out, to)
    document = yaml.safe_load((out / file).read_text())
    document[section] |= {"logit_multiplier": 4.0, "my_loss_scale": 2.0}
    (out / file).write_text(yaml.safe_dump(document))
    with pytest.raises(RefusedError, match="--accept logit_multiplier"):
        weightferry.open(out)
    assert not weightferry.open(out, accept=["logit_multiplier"]).refusals


def readings(run, feature):
    """The feature's value after following each piece of advice in the refusal."""
    with pytest.raises(RefusedError) as refusal:
        weightferry.open(run)
    return [getattr(architecture(run, set=s), feature) for s in advised_settings(refusal.value)]


def test_the_llama3_factor_that_the_stock_script_ignores_has_two_readings(run):
    edit_args(run, use_rope_scaling=True, rope_scaling_factor=8.0)
    assert architecture(run).rope_scaling == LLAMA3
    edit_args(run, rope_scaling_factor=32.0)
    assert [scaling.factor for scaling in readings(run, "rope_scaling")] == [8, 32]
    assert architecture(edit_args(run, moe_num_hash_layers=0)).rope_scaling.factor == 32


def test_the_linear_scaling_that_the_stock_script_ignores_has_two_readings(run):
    edit_args(run, rotary_seq_len_interpolation_factor=4)
    assert readings(run, "rope_scaling") == [None, LinearScaling(4.0)]
    assert architecture(edit_args(run, freeze_all_layers=False)).rope_scaling.factor == 4


def test_what_the_legacy_model_ignores_has_two_readings(legacy_run):
    edit_args(legacy_run, rotary_base=5_000_000)
    assert readings(legacy_run, "rope_theta") == [10_000, 5_000_000]
    edit_args(legacy_run, rotary_base=10_000, rope_base=5_000_000)
    assert architecture(legacy_run).rope_theta == 5_000_000
    edit_args(legacy_run, use_rope_scaling=True)
    assert readings(legacy_run, "rope_scaling") == [None, LLAMA3]


@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module"])
def test_wrappers_inside_names_are_left_out(wrapper, run, out):
    for file in run.rglob("model_optim_rng.pt"):
        content = torch.load(file, weights_only=False)
        content["model"] = {
            "module." + key.replace(".mlp.", f".{wrapper}.mlp."): value
            for key, value in content["model"].items()
        }
        torch.save(content, file)
    weightferry.convert(run, out, vocab_size=189)
    models.assert_same_weights(out, samples.folders("forks")["rope_theta"] / "expected_hf")
