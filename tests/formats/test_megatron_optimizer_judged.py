"""The optimizer state that the real frameworks save, in forms that no sample has."""

import shutil

import numpy as np
import pytest
from judges import NEMO_PYTHON, Judge
from safetensors.torch import load_file, save_file
from support import family_samples, samples
from support.training import flags_of

import weightferry
from weightferry import RefusedError, convert, diff

RUN = "--train-iters 10 --global-batch-size 4 --lr 0.003 --weight-decay 0.1 --save-interval 100"
DISTRIBUTED = "--use-distributed-optimizer"
SMALL_BUCKETS = f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 3000"
TP, EP = "tensor_model_parallel_size", "expert_model_parallel_size"
BUFFERS = "correction_bias", "ffn.gate.bias", "layer_scalar", "tid2eid"  # no optimizer trains these


@pytest.fixture(scope="module")
def megatron():
    with Judge("megatron_training") as judge:
        yield judge


@pytest.fixture(scope="module")
def bridge():
    with Judge("bridge_optimizer") as judge:
        yield judge


@pytest.mark.parametrize(
    ("sample", "ranks", "layout", "optimizer", "targets"),
    [
        ("vp", 2, {"pp": 2, "vp": 2}, SMALL_BUCKETS, ["megatron-torch"]),
        ("moe", 4, {"tp": 2, "ep": 2, "etp": 1}, DISTRIBUTED, ["megatron", "megatron-torch"]),
        ("moe", 2, {"ep": 2}, "", ["megatron-torch"]),
        (
            "glm4_moe",
            2,
            {"pp": 2, "first_stage_layers": 1},
            DISTRIBUTED,
            ["megatron", "megatron-torch"],
        ),
    ],
)
def test_unnamed_state_equals_the_named_state_of_the_same_run(
    sample, ranks, layout, optimizer, targets, megatron, tmp_path
):
    known = samples.folders("trainers") | samples.folders("families")
    source = known.get(sample, known.get(f"megatron_dp_reshardable_{sample}")) / "expected_hf"

    def trained(name, to, more=""):
        report = convert(source, tmp_path / f"{name}-start", to, dtype="bfloat16", **layout)
        flags = f"{flags_of(report)} {RUN} {optimizer} {more} --save {tmp_path / name}"
        megatron("train", flags=flags, steps=2, ranks=ranks)
        return tmp_path / name

    named = trained("named", "megatron", "--dist-ckpt-optim-fully-reshardable" if optimizer else "")
    for to in targets:
        convert(trained(to, to), tmp_path / f"{to}-moved", "megatron")
        found = diff(named, tmp_path / f"{to}-moved", training_state=True)
        assert found.same, found


def saved_by_bridge(bridge, name, folder, sizes, **options):
    source = family_samples.by_name()[name] / "expected_hf"
    convert(source, folder / "start", "megatron", dtype="bfloat16")
    ranks = max(sizes.values(), default=1)
    places = {"source": folder / "start/release", "destination": folder / "saved"}
    bridge("save", sizes=sizes, ranks=ranks, **places, **options)
    return weightferry.open(folder / "saved")


def assert_state_follows_weights(checkpoint):
    """The judge sets the moments to twice the master, and to its square."""
    slots = checkpoint.training_state.slots
    for name, master in slots["master"].items():
        first, second = (np.asarray(slots[slot][name]) for slot in ("exp_avg", "exp_avg_sq"))
        assert np.array_equal(second, (first / 2) ** 2), name
        # A norm that Megatron centres on zero has 1 added to its master, but not to its moments.
        assert any(np.allclose(np.asarray(master), first / 2 + one, atol=1e-6) for one in (0, 1)), (
            name
        )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("deepseek_v3", {TP: 2}),
        ("deepseek_v4", {}),
        ("gemma4_text_moe", {}),
        ("glm5_next", {}),
        ("gpt_oss_square_ep2", {EP: 2}),
        ("minimax_m2_tp2", {TP: 2}),
        ("nemotron_h_latent_moe", {}),
        ("nemotron_h_moe_tp2", {TP: 2}),
        ("olmoe", {TP: 2}),
        ("qwen3_5_text_tp2", {TP: 2}),
    ],
)
def test_the_flat_buffers_of_each_kind_of_block(name, sizes, bridge, tmp_path):
    checkpoint = saved_by_bridge(bridge, name, tmp_path, sizes)
    settings = checkpoint.training_state.settings
    assert (settings.step, settings.iteration, settings.consumed_samples) == (7, 8, 32)
    assert (settings.batch_size, settings.total_steps) == (4, 20)
    assert_state_follows_weights(checkpoint)
    untrained = checkpoint.weights.keys() - checkpoint.training_state.slots["master"].keys()
    assert all(name.endswith(BUFFERS) for name in untrained), untrained


@pytest.mark.parametrize(
    ("name", "sizes", "layout"),
    [
        ("qwen3_5_text_tp2", {TP: 2}, {"tp": 2}),
        ("qwen3_5_moe_text_ep2", {EP: 2}, {"ep": 2}),
        ("qwen3_vl", {}, {}),
        ("gemma3_text", {}, {}),
        ("nemotron_h_moe_tp2", {TP: 2}, {"tp": 2, "etp": 1}),
    ],
)
def test_bridge_resumes_todays_families_at_another_layout(
    name, sizes, layout, bridge, tmp_path, out
):
    convert(saved_by_bridge(bridge, name, tmp_path, {}), out, "megatron", verify=True, **layout)
    ranks = max(sizes.values(), default=1)
    found = bridge("resume", run=out, step_folder=out / "iter_0000008", sizes=sizes, ranks=ranks)
    assert found == [7, 8, 32]


def test_stages_are_refused_for_a_tied_head_with_prediction_layers(bridge, tmp_path, out):
    source = family_samples.by_name()["qwen3_next_ep2"] / "expected_hf"
    source = shutil.copytree(source, tmp_path / "tied", copy_function=shutil.copyfile)
    weights = load_file(file := source / "model.safetensors")
    save_file({name: t for name, t in weights.items() if name != "lm_head.weight"}, file)
    tied = {"tie_word_embeddings": True}
    convert(source, tmp_path / "start", "megatron", dtype="bfloat16", set=tied)
    bridge("save", sizes={}, source=tmp_path / "start/release", destination=tmp_path / "saved")
    with pytest.raises(RefusedError, match="prediction layers and a tied head"):
        convert(tmp_path / "saved", out, "megatron", pp=2)


def test_a_frozen_tower_has_no_state(bridge, tmp_path):
    checkpoint = saved_by_bridge(bridge, "qwen2_5_vl", tmp_path, {}, frozen="visual")
    assert_state_follows_weights(checkpoint)
    trained = {name for name in checkpoint.weights if "visual" not in name}
    assert checkpoint.training_state.slots["exp_avg"].keys() == trained


def test_a_frozen_norm_that_equals_its_neighbour_is_refused(bridge, copy_of, tmp_path):
    file = copy_of("qwen3") / "model.safetensors"
    weights = load_file(file)
    weights |= {n: t * 0 + 1 for n, t in weights.items() if "q_norm" in n or "k_norm" in n}
    save_file(weights, file)
    convert(file.parent, tmp_path / "start", "megatron", dtype="bfloat16")
    places = {"source": tmp_path / "start/release", "destination": tmp_path / "saved"}
    bridge("save", sizes={}, frozen="k_layernorm", **places)
    with pytest.raises(RefusedError, match=r"one state fits both \S+q_layernorm.* and \S+k_layer"):
        convert(tmp_path / "saved", tmp_path / "moved", "megatron")


def test_megatron_goes_on_with_a_run_of_nemo(megatron, saved, tmp_path, out):
    convert(saved("llama"), tmp_path / "start", "nemo", dtype="bfloat16")
    with Judge("nemo_training", python=NEMO_PYTHON) as nemo:
        live = nemo("train", source=tmp_path / "start", destination=tmp_path / "run", steps=3)
    state = weightferry.open(tmp_path / "run").training_state
    for slot in ("exp_avg", "exp_avg_sq"):
        total = sum(np.asarray(each).sum(dtype=float) for each in state.slots[slot].values())
        assert total == pytest.approx(live[slot], rel=0.02)  # less the vocabulary's padding
    assert (state.settings.batch_size, state.settings.total_steps) == (2, 10)

    moved = megatron("train", flags=flags_of(convert(tmp_path / "run", out, "megatron")), steps=1)
    assert (moved["start"], moved["samples"]) == (3, 6)
    assert moved["rates"] == [pytest.approx(live["lr"])]
