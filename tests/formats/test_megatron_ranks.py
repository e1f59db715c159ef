"""A file for each rank: resharding, the legacy model's spellings, and ranks that do not agree."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models, samples

import weightferry
from weightferry import DamagedError, RefusedError, UsageError
from weightferry.containers.torch_file import TorchFile
from weightferry.storage import LocalPath

EVEN_STAGES = [{}, {"pp": 2}, {"pp": 4}, {"pp": 2, "vp": 2}]
UNEVEN_STAGES = [
    {"pp": 2, "first_stage_layers": 3},
    {"pp": 3, "first_stage_layers": 1, "last_stage_layers": 2},
]


@st.composite
def layouts(draw, experts):
    kinds = ["megatron-torch", "megatron"] + ([] if experts else ["megatron-legacy"])
    to = draw(st.sampled_from(kinds))
    if to == "megatron":
        return {"to": to}
    tp = draw(st.sampled_from([1, 2] if to == "megatron-legacy" else [1, 2, 4]))
    pipelines = EVEN_STAGES + (UNEVEN_STAGES if to == "megatron-torch" else [])
    layout = {
        "to": to,
        "accept": models.accept_for(to),
        "tp": tp,
        **draw(st.sampled_from(pipelines)),
    }
    if experts:
        layout["ep"] = draw(st.sampled_from([1, 2, 3]))
        layout["etp"] = draw(st.sampled_from([n for n in (1, 2, 4) if tp % n == 0]))
    return layout | {"transformer_impl": draw(st.sampled_from(["transformer_engine", "local"]))}


@pytest.mark.parametrize("recipe", ["llama_biases", "llama_tied", "qwen2_moe", "qwen3_moe_mixed"])
@settings(max_examples=8)
@given(data=st.data())
def test_resharding_between_random_layouts_changes_no_bit(recipe, saved, data):
    with tempfile.TemporaryDirectory() as scratch:
        first, second, direct, back = (Path(scratch) / name for name in "abcd")
        layout = layouts(experts="moe" in recipe)
        weightferry.convert(saved(recipe), first, **data.draw(layout))
        weightferry.convert(first, second, **(last := data.draw(layout)))
        weightferry.convert(saved(recipe), direct, **last)
        assert models.contents(second) == models.contents(direct)
        weightferry.convert(second, back)
        models.assert_same_weights(back, saved(recipe))


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("llama", {"tp": 3}, "--tp 2 or --tp 4"),
        ("llama", {"pp": 3}, "--pp 2 or --pp 4.*--first-stage-layers"),
        ("llama", {"pp": 2, "vp": 3}, "--vp 2"),
        ("llama", {"vp": 2}, "--vp needs --pp"),
        ("llama", {"ep": 2}, "this model has none"),
        ("llama", {"tp": 0}, "between 1 and"),
        ("gemma4_shared", {"tp": 2}, "embedding of the layers.*--tp 1"),
        ("mixtral", {"tp": 3}, r"heads in \d+ groups\. The nearest"),
        ("deepseek_v3", {"tp": 3}, "latent attention's .* rows.*shared expert's width"),
        ("mixtral", {"ep": 5}, "--ep 4 or --ep 6"),
        ("mixtral", {"tp": 2, "etp": 4}, "--etp 2"),
    ],
)
def test_a_layout_that_does_not_divide_names_the_nearest(recipe, options, message, saved, out):
    with pytest.raises(UsageError, match=message):
        weightferry.convert(saved(recipe), out, "megatron-torch", **options)


@pytest.mark.parametrize(
    ("recipe", "feature"),
    [("llama_3", "rope_scaling"), ("qwen3", "qk_norm"), ("mixtral", "num_experts")],
)
def test_the_legacy_model_refuses_what_it_lacks(recipe, feature, saved, out):
    with pytest.raises(RefusedError, match=feature):
        weightferry.convert(saved(recipe), out, "megatron-legacy")


def test_the_legacy_model_has_no_uneven_stages(saved, out):
    with pytest.raises(UsageError, match="only even stages"):
        weightferry.convert(
            saved("llama"), out, "megatron-legacy", accept="rope_theta", pp=2, first_stage_layers=1
        )


def edit_ranks(run, edit, pattern="*"):
    for file in run.glob(f"release/mp_rank_{pattern}/model_optim_rng.pt"):
        content = torch.load(file, weights_only=False)
        edit(content)
        torch.save(content, file)


def test_we_write_the_keys_that_the_real_legacy_model_saved(tmp_path, out):
    def keys(state, prefix=""):
        return {
            name
            for key, value in state.items()
            for name in (
                keys(value, f"{prefix}{key}/")
                if isinstance(value, dict)
                else [(prefix + key, value.shape)]
            )
        }

    theirs = samples.folders("megatron")["legacy_llama_mha_tp2pp2_v004"] / "checkpoint"
    weightferry.convert(theirs, out, "megatron-legacy", tp=2, pp=2, transformer_impl="local")

    for file in theirs.glob("iter_*/*/model_optim_rng.pt"):
        archive = TorchFile.open(LocalPath(file))
        entries = archive.entries(archive.content["model"])
        expected = {(key, archive.tensor(value, key).shape) for key, value in entries}
        ours = torch.load(out / "release" / file.parent.name / file.name, weights_only=False)
        assert {
            (key.replace("/", "."), tuple(shape)) for key, shape in keys(ours["model"])
        } == expected


@pytest.fixture
def legacy(saved, tmp_path):
    def make(recipe):
        run = tmp_path / "run"
        weightferry.convert(saved(recipe), run, "megatron-legacy", tp=2, accept="rope_theta")
        return run

    return make


@pytest.mark.parametrize(("version", "order"), [(0, (1, 0, 2, 3)), (1.0, (0, 2, 1, 3))])
def test_the_older_orders_of_fused_attention_rows(version, order, legacy, saved, out):
    def make_older(content):
        content["checkpoint_version"] = version
        encoder = content["model"]["language_model"]["encoder"]
        for key in [key for key in encoder if "query_key_value" in key]:
            encoder[key] = encoder[key].view(4, 3, 6, 48).permute(order).reshape(72, 48)

    run = legacy("llama_square")
    edit_ranks(run, make_older)
    weightferry.convert(run, out)
    models.assert_same_weights(out, saved("llama_square"))


def test_a_fork_with_separate_query_and_key_value(legacy, saved, out):
    def separate(content):
        encoder = content["model"]["language_model"]["encoder"]
        for key in [key for key in encoder if "query_key_value" in key]:
            query, key_value = encoder.pop(key).split([40, 20])
            encoder[key.replace("query_key_value", "query")] = query
            encoder[key.replace("query_key_value", "key_value")] = key_value

    run = legacy("llama")
    edit_ranks(run, separate)
    weightferry.convert(run, out)
    models.assert_same_weights(out, saved("llama"))


def test_weights_that_are_views_into_one_buffer(saved, tmp_path, out):
    def share_one_buffer(content):
        weights = {key: value for key, value in content["model"].items() if value is not None}
        buffer = torch.cat([weight.flatten() for weight in weights.values()])
        views = buffer.split([weight.numel() for weight in weights.values()])
        for (key, weight), view in zip(weights.items(), views, strict=True):
            content["model"][key] = view.view(weight.shape)

    weightferry.convert(saved("llama"), tmp_path / "run", "megatron-torch", tp=2)
    edit_ranks(tmp_path / "run", share_one_buffer)
    weightferry.convert(tmp_path / "run", out)
    models.assert_same_weights(out, saved("llama"))


@pytest.mark.parametrize(
    ("rank", "key"),
    [("01_001", "decoder.final_layernorm.weight"), ("00_001", "output_layer.weight")],
    ids=["a norm across tensor ranks", "a tied head across stages"],
)
def test_copies_that_differ_stop_the_run(rank, key, saved, tmp_path, out):
    weightferry.convert(saved("llama_tied"), tmp_path / "run", "megatron-torch", tp=2, pp=2)
    edit_ranks(tmp_path / "run", lambda content: content["model"][key].view(-1)[7].add_(1), rank)
    with pytest.raises(RefusedError, match=f"{key}.*differs"):
        weightferry.convert(tmp_path / "run", out)
    assert not out.exists()


def test_copies_of_a_tower_that_differ_stop_the_run(saved, tmp_path, out):
    key = "vision_tower.ln_pre.weight"
    weightferry.convert(saved("mistral3"), tmp_path / "run", "megatron-torch", tp=2)
    edit_ranks(tmp_path / "run", lambda content: content["model"][key][7].add_(1), "01")
    with pytest.raises(RefusedError, match=f"{key}.*differs"):
        weightferry.convert(tmp_path / "run", out)


def test_a_missing_rank_or_one_from_another_iteration_is_named(saved, out):
    weightferry.convert(saved("llama"), out, "megatron-torch", tp=2, pp=2)
    edit_ranks(out, lambda content: content.update(iteration=5), "01_000")
    with pytest.raises(DamagedError, match=r"mp_rank_01_000.*another iteration"):
        weightferry.open(out)
    shutil.rmtree(out / "release/mp_rank_01_000")
    with pytest.raises(DamagedError, match="missing: mp_rank_01_000"):
        weightferry.open(out)


def test_optimizer_state_beside_the_weights_is_never_read(saved, tmp_path, out, monkeypatch):
    run = tmp_path / "run"
    weightferry.convert(saved("llama"), run, "megatron-legacy", tp=2, accept="rope_theta")
    edit_ranks(run, lambda content: content.update(optimizer={"moments": torch.ones(1 << 20)}))
    read, sizes = LocalPath.read_into, []
    monkeypatch.setattr(
        LocalPath,
        "read_into",
        lambda self, offset, buffer: sizes.append(len(buffer)) or read(self, offset, buffer),
    )
    report = weightferry.convert(run, out)
    assert "optimizer state" in report.left_behind
    assert sum(sizes) < 1 << 20
