"""Runs and adapters of models whose post_layernorm has an epsilon that no config states."""

import pytest
import torch
from judges import Judge
from support import family_samples, models
from support.training import BRIDGE_LOADER, TOLERANCE

import weightferry
from weightferry import RefusedError

IDS = [token % 90 for token in models.IDS]  # the samples have no more
AS_STOCK = {"post_norm_eps": 1e-5}
BOTH_WAYS = r"--set post_norm_eps=1e-05.*--accept post_norm_eps"


def quiet(source, folder):
    """A copy whose branches have outputs so small that the epsilon matters."""
    weightferry.convert(source, folder, dtype="float32")
    last = {n: w for n, w in models.weights(folder).items() if "o_proj" in n or "down_proj" in n}
    models.edit_weights(folder, {name: weight / 64 for name, weight in last.items()})
    return folder


@pytest.fixture
def model(request, saved, tmp_path):
    name = getattr(request, "param", "gemma3_text")
    sample = family_samples.by_name().get(name)
    return quiet(sample / "expected_hf" if sample else saved(name), tmp_path / "model")


def trained(model, run):
    """Gives the run, and the call with which stock Bridge loads it."""
    weightferry.convert(model, run, "megatron")
    (run / "release/weightferry.json").unlink()
    common = torch.load(run / "release/common.pt", weights_only=False)
    torch.save(common | {"iteration": 500}, run / "release/common.pt")
    return run, f"{BRIDGE_LOADER}('{run}/release')"


@pytest.mark.parametrize(
    "model", ["gemma2", "gemma3_text", "gemma4_text_moe", "exaone4", "olmo3"], indirect=True
)
def test_a_run_has_a_flag_for_each_epsilon(model, tmp_path, bridge_engine):
    models.edit_config(model, rms_norm_eps=1e-6)
    run, call = trained(model, tmp_path / "run")
    with pytest.raises(RefusedError, match=BOTH_WAYS):
        weightferry.convert(run, tmp_path / "refused")

    weightferry.convert(run, corrected := tmp_path / "corrected", accept=["post_norm_eps"])
    models.assert_same_weights(corrected, model)
    weightferry.convert(run, stock := tmp_path / "stock", set=AS_STOCK, base=model, verify=True)
    in_bridge = bridge_engine("logits", call=call, ids=IDS)
    assert models.error(in_bridge, models.logits(corrected, IDS)) > 0.01
    assert models.error(in_bridge, models.logits(stock, IDS)) < 10 * TOLERANCE


@pytest.mark.parametrize("to", ["megatron", "megatron-torch"])
def test_megatron_keeps_the_epsilon_and_the_weights(to, model, tmp_path, out):
    run, _ = trained(model, tmp_path / "run")
    report = weightferry.convert(run, moved := tmp_path / "moved", to, set=AS_STOCK, verify=True)
    assert "'eps'" not in report.how_to_load
    assert weightferry.open(moved).architecture.post_norm_eps == 1e-5
    weightferry.convert(moved, out, set={"post_norm_eps": 1e-6})
    models.assert_same_weights(out, model)


def test_diff_tells_the_two_exports_apart(model, tmp_path, out):
    run, _ = trained(model, tmp_path / "run")
    weightferry.convert(run, moved := tmp_path / "moved", "megatron", set=AS_STOCK)
    weightferry.convert(moved, out)
    assert weightferry.diff(moved, out).same
    assert not weightferry.diff(moved, model).same


def test_a_run_with_bridges_epsilon_in_every_norm_needs_no_flag(model, tmp_path, out):
    models.edit_config(model, rms_norm_eps=1e-5)
    weightferry.convert(trained(model, tmp_path / "run")[0], out)
    models.assert_same_weights(out, model)


@pytest.mark.parametrize("model", ["gemma4_text"], indirect=True)
def test_dense_gemma_4_stops_only_with_an_epsilon_that_no_release_has(model, tmp_path, out):
    weightferry.convert(trained(model, tmp_path / "run")[0], out)
    models.assert_same_weights(out, model)
    models.edit_config(model, rms_norm_eps=1e-5)
    with pytest.raises(RefusedError, match="--accept value_norm"):
        weightferry.open(trained(model, tmp_path / "other")[0])


@pytest.fixture(scope="module")
def bridge_adapting():
    with Judge("bridge_hybrid_adapters") as judge:
        yield judge


@pytest.fixture
def adapt(model, tmp_path, bridge_adapting):
    def adapted(*targets):
        weightferry.convert(model, tmp_path / "base", "megatron")
        places = {"weights": tmp_path / "base/release", "destination": tmp_path / "adapter"}
        logits = bridge_adapting("adapt", ids=IDS, dim=4, target_modules=targets, **places)
        return tmp_path / "adapter", logits

    return adapted


def test_an_adapter_merges_with_the_epsilon_that_it_was_trained_with(model, adapt, out):
    adapter, in_bridge = adapt("linear_qkv", "linear_fc1")
    with pytest.raises(RefusedError, match=BOTH_WAYS):
        weightferry.convert(model, out, "hf", lora=adapter)
    with pytest.raises(RefusedError, match="merge the adapter into its base"):
        weightferry.convert(adapter, out, set=AS_STOCK)
    weightferry.convert(model, out, "hf", lora=adapter, set=AS_STOCK)
    assert models.error(in_bridge, models.logits(model, IDS)) > 0.01
    assert models.error(in_bridge, models.logits(out, IDS)) < TOLERANCE


@pytest.mark.parametrize("target", ["linear_proj", "linear_fc2"])
def test_an_adapter_that_is_added_after_the_norm_stops(target, model, adapt, out):
    adapter, in_bridge = adapt(target)
    with pytest.raises(RefusedError, match=f"trains {target}.*applies a norm"):
        weightferry.convert(model, out, "hf", lora=adapter, set=AS_STOCK)
    weightferry.convert(model, out, "hf", lora=adapter, set=AS_STOCK, accept=["target_modules"])
    assert models.error(in_bridge, models.logits(out, IDS)) > 0.01


@pytest.mark.parametrize("model", ["gemma4_text"], indirect=True)
def test_dense_gemma_4_has_its_norms_apart_so_any_adapter_merges(model, adapt, out):
    adapter, in_bridge = adapt("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
    weightferry.convert(model, out, "hf", lora=adapter)
    assert models.error(in_bridge, models.logits(model, IDS)) > 0.01
    assert models.error(in_bridge, models.logits(out, IDS)) < 10 * TOLERANCE


@pytest.mark.parametrize("model", ["gemma4_text_moe", "ernie4_5_moe"], indirect=True)
def test_an_adapter_on_a_router_that_does_more_than_multiply_stops(model, adapt, out):
    adapter, in_bridge = adapt("router")
    with pytest.raises(RefusedError, match="trains router"):
        weightferry.convert(model, out, "hf", lora=adapter, set=AS_STOCK)
    weightferry.convert(model, out, "hf", lora=adapter, set=AS_STOCK, accept=["target_modules"])
    assert models.error(in_bridge, models.logits(out, IDS)) > 0.001
