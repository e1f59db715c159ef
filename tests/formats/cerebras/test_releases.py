"""What each release is given, and what passes between them."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cerebras, files, models
from support.cerebras import edit_params, section

import weightferry
from weightferry import Architecture, RefusedError
from weightferry.dialects.cerebras.dialect import Cerebras
from weightferry.dialects.cerebras.releases import RELEASES
from weightferry.model import Model
from weightferry.model.compare import real_differences


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("oldest"), "llama_tied", **cerebras.OLDEST)


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_each_release_gets_its_container_and_its_fields(release, oldest, out):
    weightferry.convert(oldest, out / "cs", str(release), verify=True)
    found, fields = weightferry.open(out / "cs"), section(out / "cs")
    container = "torch.save" if release < (2, 0) else f"HDF5 0.{4 + (release >= (2, 5))}"
    assert (found.format, found.container) == (str(release), container)
    assert ("use_rms_norm" in fields, "norm_type" in fields) == (
        release < (2, 0),
        release >= (2, 0),
    )
    assert ("rope_theta" in fields) == (release >= (2, 1))
    assert ("mixed_precision" in fields, "name" in fields) == (release < (2, 4), release >= (2, 4))
    weightferry.convert(out / "cs", out / "back")
    models.assert_same_weights(out / "back", oldest)
    assert models.settings(out / "back") == models.settings(oldest)


def test_the_newest_release_has_three_names_and_the_same_bytes_each_time(oldest, out):
    for name in ("cerebras", "CS-current", "cs-2.10"):
        weightferry.convert(oldest, out / name, name)
        assert models.contents(out / name) == models.contents(out / "cerebras")


def test_torch_itself_loads_release_1_9(oldest, out):
    weightferry.convert(oldest, out, "cs-1.9")
    files.assert_equal(torch.load(out / "model.mdl")["model"], cerebras.stored(out))


@pytest.mark.parametrize(
    ("changes", "feature", "last_without", "first_with"),
    [
        ({"num_key_value_heads": 2}, "num_key_value_heads", "cs-1.9", "cs-2.0"),
        ({"rope_theta": 5e5}, "rope_theta", "cs-2.0", "cs-2.1"),
        ({"model_type": "mistral", "sliding_window": 5}, "sliding_window", "cs-2.1", "cs-2.2"),
        ({"rope_scaling": models.LLAMA3}, "rope_scaling", "cs-2.2", "cs-2.3"),
        ({"head_dim": 10}, "head_dim", "cs-2.2", "cs-2.3"),
        ({"model_type": "mixtral", "num_local_experts": 4}, "num_experts", "cs-2.2", "cs-2.3"),
        ({"rope_scaling": models.YARN | {"truncate": False}}, "rope_scaling", "cs-2.9", "cs-2.10"),
    ],
)
def test_a_missing_feature_names_the_first_release(
    changes, feature, last_without, first_with, tmp_path
):
    config = {"model_type": "llama"} | models.SIZES | cerebras.OLDEST | changes
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    for release in {"cs-1.9", last_without}:
        with pytest.raises(
            RefusedError, match=f"{feature} = .*first release that can is {first_with}"
        ):
            weightferry.convert_config(file, release)
    assert weightferry.convert_config(file, first_with).format == first_with


@pytest.mark.parametrize("recipe", ["qwen3", "qwen2_moe", "qwen2_windows"])
def test_what_no_release_has_is_refused(recipe, saved, out):
    with pytest.raises(RefusedError, match=r"cerebras can(not)? hold"):
        weightferry.convert(saved(recipe), out, "cerebras")


def test_the_window_of_2_2_leaves_out_the_current_token(tmp_path, out):
    source = models.save(tmp_path / "hf", "mistral", head_dim=6)
    weightferry.convert(source, out / "old", "cs-2.2")
    weightferry.convert(out / "old", out / "new", "cs-2.3")
    lengths = [section(out / name)["attention_sliding_window_length"] for name in ("old", "new")]
    assert lengths == [4, 5]


def test_partial_rotary_moves_only_the_rotated_rows(out, tmp_path):
    source = edit_params(cerebras.copy_of_sample("cs210_llama3_bf16", tmp_path), rotary_dim=6)
    with pytest.raises(RefusedError, match="partial_rotary_factor"):
        weightferry.convert(source, out)
    weightferry.convert(source, out, accept=["partial_rotary_factor"])
    theirs = cerebras.stored(source)[
        "transformer_decoder.layers.0.self_attn.proj_k_dense_layer.weight"
    ]
    order = [0, 2, 4, 1, 3, 5, *range(6, 16)]
    ours = models.weights(out)["model.layers.0.self_attn.k_proj.weight"]
    assert torch.equal(ours, theirs.reshape(-1, 16, 64)[:, order].reshape(-1, 64))


def test_megatron_gets_the_same_rope_layout_as_from_hugging_face(out):
    sample = cerebras.sample("cs210_mha_fp16")
    for name in ("checkpoint", "expected_hf"):
        report = weightferry.convert(sample / name, out / name, "megatron")
        assert "interleaved" not in report.how_to_load
    data = [
        cerebras.only(out / name, "*/*.distcp").read_bytes()
        for name in ("checkpoint", "expected_hf")
    ]
    assert data[0] == data[1]


def test_training_settings_pass_as_far_as_the_release_takes_them(oldest, out):
    weightferry.convert(oldest, out / "1.9", "cs-1.9")
    initializer = {"name": "normal", "std": 0.01}
    settings = {"use_bfloat16": True, "dropout_rate": 0.2, "initializer": initializer}
    edit_params(out / "1.9", **settings, sections={"runconfig": {"seed": 1}})
    weightferry.convert(out / "1.9", out / "2.2", "cs-2.2")
    assert section(out / "2.2")["fp16_type"] == "bfloat16"
    report = weightferry.convert(out / "1.9", out / "2.10", "cs-2.10")
    newest = section(out / "2.10")
    assert (newest["dropout_rate"], newest["initializer"]) == (0.2, initializer)
    assert all(
        any(word in line for line in report.left_behind) for word in ("runconfig", "use_bfloat16")
    )
    files.assert_equal(cerebras.stored(out / "2.10"), cerebras.stored(out / "1.9"))


def test_mup_stays_mup_upwards_and_downwards(out):
    source = cerebras.sample("cs21_mup_old") / "checkpoint"
    weightferry.convert(source, out / "new", "cs-2.10")
    new = {"mup_base_hidden_size": 12, "mup_base_filter_size": 20, "output_logits_alpha": 1.6}
    assert (new | {"embeddings_scale": 3, "share_embedding_weights": True}).items() <= section(
        out / "new"
    ).items()
    assert "output_logits_scale" not in section(out / "new")
    weightferry.convert(out / "new", out / "hf")
    assert cerebras.error_against_sample(out / "hf", "cs21_mup_old") < 1e-5

    weightferry.convert(out / "new", out / "old", "cs-2.1")
    assert section(out / "old")["output_logits_scale"] == 0.4
    assert cerebras.params(out / "old")["optimizer"] == {
        "adjust_learning_rate": {"decoder_kernel": 0.25}
    }
    files.assert_equal(cerebras.stored(out / "old"), cerebras.stored(source))


@pytest.mark.parametrize("route", [[], ["cs-2.1"], ["cs-2.10"], ["megatron"]])
def test_the_new_mup_fields_mean_the_same_on_every_route(route, tmp_path, out):
    # The sample's own multipliers, 0.4 and one over the head size of 12, spelled otherwise.
    source = edit_params(
        cerebras.copy_of_sample("cs21_mup_old", tmp_path),
        "output_logits_scale",
        mup_base_hidden_size=3,
        mup_base_filter_size=5,
        output_logits_alpha=1.6,
        scale_output_logits_by_d=False,
        scale_qk_dot_by_d=False,
        attention_logits_alpha=12**-0.5,
    )
    for step, target in enumerate([*route, "hf"]):
        weightferry.convert(source, source := out / str(step), target)
    assert cerebras.error_against_sample(source, "cs21_mup_old") < 1e-5


def test_mup_scales_learned_positions_with_the_embedding(tmp_path, out):
    source = edit_params(cerebras.copy_of_sample("cs20_gpt2", tmp_path), embeddings_scale=4.0)
    weightferry.convert(source, out)
    ours, plain = models.weights(out), models.weights(cerebras.sample("cs20_gpt2") / "expected_hf")
    for name in ("transformer.wte.weight", "transformer.wpe.weight"):
        assert torch.equal(ours[name], 4 * plain[name])
    assert torch.equal(ours["lm_head.weight"], plain["transformer.wte.weight"])


@settings(max_examples=60)
@given(
    pairs=st.tuples(st.integers(1, 128), st.integers(0, 128)),
    groups=st.sampled_from([1, 2, 4]),
    scales=st.tuples(*[st.floats(0.01, 100)] * 3),
    window=st.none() | st.integers(2, 99),
    full=st.sampled_from([(), (0, 2), (1,)]),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_the_newest_release_holds_these_features(pairs, groups, scales, window, full, switches):
    head_dim = 2 * sum(pairs)
    architecture = Architecture(
        **dict(zip(("embedding_scale", "logit_scale", "attention_scale"), scales, strict=True)),
        **dict(zip(("qkv_bias", "mlp_bias", "post_norms", "gated_mlp"), switches, strict=True)),
        vocab_size=9,
        hidden_size=8,
        intermediate_size=7,
        num_hidden_layers=3,
        max_position_embeddings=100,
        norm_eps=1e-5,
        num_attention_heads=4,
        num_key_value_heads=groups,
        head_dim=head_dim,
        partial_rotary_factor=min(1, (2 * pairs[0] + 0.5) / head_dim),
        sliding_window=window,
        full_attention_layers=full,
    )
    held = Cerebras().nearest(Model(architecture, {}))
    assert real_differences(architecture, held) == []
