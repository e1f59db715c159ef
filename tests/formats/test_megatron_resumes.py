"""Megatron-LM goes on with a run that weightferry has moved, by the flags in the report."""

import re

import pytest
from judges import Judge
from support import samples
from support.training import flags_of

from weightferry import RefusedError, convert, diff

RUN = """
    --train-iters 10 --global-batch-size 4 --lr 0.003 --min-lr 0.0003 --lr-decay-style cosine
    --lr-warmup-iters 2 --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 0.5
"""
DISTRIBUTED = "--use-distributed-optimizer"


@pytest.fixture(scope="module")
def megatron():
    with Judge("megatron_training") as judge:
        yield judge


def saving_to(folder):
    return f"--save {folder} --save-interval 100"


def trained(megatron, source, folder, ranks, more, **layout):
    """A run of 3 steps, and its flags."""
    flags = f"{flags_of(convert(source, folder / 'start', 'megatron', **layout))} {RUN} {more}"
    megatron("train", flags=f"{flags} {saving_to(folder / 'run')}", steps=3, ranks=ranks)
    return folder / "run", flags


@pytest.mark.parametrize(
    ("recipe", "more", "old_ranks", "old", "new_ranks", "new"),
    [
        ("llama", DISTRIBUTED, 8, {"tp": 2, "pp": 2}, 2, {"pp": 2, "vp": 2}),
        (
            "llama_tied",
            f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable",
            2,
            {"pp": 2},
            4,
            {"tp": 2},
        ),
        (
            "llama",
            f"{DISTRIBUTED} --decoupled-lr 0.02 --decoupled-min-lr 0.01",
            2,
            {"pp": 2},
            1,
            {},
        ),
        ("qwen2", "", 2, {"tp": 2}, 2, {}),
        ("qwen3_moe", DISTRIBUTED, 2, {"ep": 2}, 2, {"pp": 2}),
        ("deepseek_v3", DISTRIBUTED, 1, {}, 2, {"ep": 2}),
    ],
)
def test_a_run_goes_on_at_another_layout(
    recipe, more, old_ranks, old, new_ranks, new, megatron, saved, tmp_path, out
):
    run, flags = trained(megatron, saved(recipe), tmp_path, old_ranks, more, **old)
    unmoved = megatron("train", flags=f"{flags} --load {run}", steps=5, ranks=old_ranks)

    report = convert(run, out, "megatron", verify=True, **new)
    again = f"{flags_of(report)} {saving_to(tmp_path / 'again')}"
    megatron("train", flags=again, steps=0, ranks=new_ranks)
    found = diff(run, tmp_path / "again", training_state=True)
    assert found.same, found
    if "--decoupled-lr" in more:
        with pytest.raises(RefusedError, match="decoupled_lr"):
            convert(run, tmp_path / "trainer", "hf", training_state=True)

    moved = megatron("train", flags=flags_of(report), steps=5, ranks=new_ranks)
    assert (moved["start"], moved["samples"]) == (3, 12)
    assert moved["rates"] == unmoved["rates"]
    assert moved["losses"] == pytest.approx(unmoved["losses"], abs=0.03)


def test_at_the_same_layout_the_losses_are_exactly_the_same(megatron, saved, tmp_path, out):
    run, flags = trained(megatron, saved("llama"), tmp_path, 1, DISTRIBUTED)
    unmoved = megatron("train", flags=f"{flags} --load {run}", steps=5)
    resuming = flags_of(convert(run, out, "megatron"))
    assert megatron("train", flags=resuming, steps=5) == unmoved
    plain = megatron("train", flags=resuming.replace(DISTRIBUTED, ""), steps=5)
    assert plain["losses"] == pytest.approx(unmoved["losses"], abs=1e-3)

    restarted = flags_of(convert(run, tmp_path / "weights", "megatron", training_state=False))
    afresh = megatron("train", flags=f"{restarted} {RUN}", steps=5)
    assert afresh["start"] == 0
    assert afresh["losses"] != pytest.approx(unmoved["losses"], abs=0.03)


@pytest.mark.parametrize(
    ("name", "layout"), [("deepspeed_zero2_aligned", {"pp": 2}), ("trainer_fsdp2_moe", {"ep": 2})]
)
def test_it_goes_on_with_another_trainers_run(name, layout, megatron, tmp_path, out):
    sample = samples.folders("trainers")[name]
    base = {"base": sample / "expected_hf"}
    report = convert(
        sample / "checkpoint",
        out,
        "megatron",
        training_state=True,
        dtype="bfloat16",
        **base | layout,
    )
    flags = f"--train-iters 10 --global-batch-size 4 {flags_of(report)}"
    found = megatron("train", flags=f"{flags} {saving_to(tmp_path / 'again')}", steps=0, ranks=2)
    assert found["start"] == samples.about(sample)["step"]
    ours = diff(out, tmp_path / "again", training_state=True)
    assert not ours.weights, ours
    assert len(megatron("train", flags=flags, steps=1, ranks=2)["losses"]) == 1


def test_with_the_flags_that_the_report_asks_for_the_schedule_goes_on(
    megatron, saved, tmp_path, out
):
    run, flags = trained(megatron, saved("llama"), tmp_path, 1, DISTRIBUTED)
    unmoved = megatron("train", flags=f"{flags} --load {run}", steps=3)
    # Trainer's sharded form has no place for the batch size or for the kind of schedule.
    convert(run, tmp_path / "fsdp", "fsdp", training_state=True)
    options = {"training_state": True, "dtype": "bfloat16"}
    first = convert(tmp_path / "fsdp", tmp_path / "to zero", "megatron", **options)
    assert "rate as --min-lr" in " ".join(first.warnings)
    report = convert(tmp_path / "fsdp", out, "megatron", min_lr=0.0003, **options)
    given = """--global-batch-size 4 --clip-grad 0.5 --lr-decay-style cosine --lr-warmup-iters 2
        --lr 0.003"""
    (note,) = (note for note in report.notes if "does not record" in note)
    assert re.findall(r"--[\w-]+", note) == given.split()[::2]
    moved = megatron("train", flags=f"{flags_of(report)} {given}", steps=3)
    assert (moved["start"], moved["samples"]) == (3, 12)
    assert moved["rates"] == unmoved["rates"]
