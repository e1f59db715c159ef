"""Megatron-Bridge goes on with a run that weightferry has moved, by the call in the report."""

import re

import pytest
from judges import Judge
from support import family_samples

from weightferry import convert

# A user's own script, which knows nothing of the config that weightferry writes for a run.
START = """
from megatron.bridge.training.config import *
from megatron.bridge.training.model_load_save import load_model_config
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.{step}_step import forward_step
config = ConfigContainer(
    model=load_model_config("{start}/release")[0],
    train=TrainingConfig(micro_batch_size=1, global_batch_size=2, train_iters=10),
    optimizer=OptimizerConfig(
        lr=0.003, min_lr=0.0003, adam_beta2=0.95, clip_grad=0.5, use_distributed_optimizer=True
    ),
    scheduler=SchedulerConfig(
        lr_decay_style="cosine", lr_warmup_iters=2, start_weight_decay=0.3, end_weight_decay=0.3
    ),
    checkpoint=CheckpointConfig(pretrained_checkpoint="{start}", save="{run}", save_interval=3),
    tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=50),
    logger=LoggerConfig(),
    dataset=data,
    mixed_precision="bf16_mixed",
)
config.model.seq_length = data.seq_length
{settings}
pretrain(config, forward_step)
"""
EXACT, NOISE = 0, 0.02  # another layout adds up bfloat16 numbers in another order


@pytest.fixture(scope="module")
def bridge():
    with Judge("bridge_training") as judge:
        yield judge


@pytest.mark.parametrize(
    ("name", "settings", "layout", "ranks", "tolerance"),
    [
        ("qwen3_5", "", {"pp": 2}, 2, NOISE),
        ("gemma3_text", "config.optimizer.decoupled_lr = 0.01", {"tp": 2}, 2, NOISE),
        ("gemma3_text", "", {}, 1, EXACT),
        (
            "qwen3_vl_moe_tp2",
            "config.model.freeze_vision_model = True; config.model.moe_aux_loss_coeff = 0.5",
            {},
            1,
            EXACT,
        ),
    ],
)
def test_a_moved_run_has_the_losses_of_one_that_stayed(
    name, settings, layout, ranks, tolerance, bridge, tmp_path, out
):
    sample, start, run = family_samples.by_name()[name], tmp_path / "start", tmp_path / "run"
    has_tower = "vision_config" in (sample / "expected_hf/config.json").read_text()
    image = sample / "logits.safetensors" if has_tower else None
    convert(sample / "expected_hf", start, "megatron", dtype="bfloat16")
    script = START.format(start=start, run=run, settings=settings, step="vlm" if image else "gpt")
    stayed = bridge("train", call=script, last_step=8, image=image)

    stock = {"post_norm_eps": 1e-5} if name == "gemma3_text" else {}
    report = convert(run, out, "megatron", iteration=3, set=stock, **layout)
    assert "not carried" not in "".join(report.notes)
    moved = bridge("train", call=report.how_to_load, last_step=8, image=image, ranks=ranks)
    assert (moved["start"], moved["samples"]) == (3, 6)
    assert moved["rates"] == stayed["rates"][3:]
    assert moved["losses"] == pytest.approx(stayed["losses"][3:], abs=tolerance, rel=0)


def test_with_the_settings_that_the_report_asks_for_the_schedule_goes_on(bridge, tmp_path, out):
    sample, start, run = family_samples.by_name()["gemma3_text"], tmp_path / "s", tmp_path / "run"
    convert(sample / "expected_hf", start, "megatron", dtype="bfloat16")
    script = START.format(
        start=start, run=run, settings="config.optimizer.min_lr = 0.0", step="gpt"
    )
    stayed = bridge("train", call=script, last_step=5)
    # Trainer's sharded form has no place for the batch size or for the kind of schedule.
    convert(
        run, tmp_path / "fsdp", "fsdp", iteration=3, training_state=True, accept="post_norm_eps"
    )
    options = {"training_state": True, "dtype": "bfloat16", "tokenizer": sample / "expected_hf"}
    report = convert(tmp_path / "fsdp", out, "megatron", **options)
    assert "HuggingFaceTokenizer" in report.how_to_load
    settings = {
        "config.train.global_batch_size": 2,
        "config.optimizer.clip_grad": 0.5,
        "config.optimizer.lr": 0.003,
        "config.scheduler.lr_decay_style": "cosine",
        "config.scheduler.lr_warmup_iters": 2,
    }
    assert set(re.findall(r"config\.\w+\.\w+", " ".join(report.notes))) == settings.keys()
    given = "; ".join(f"{name} = {value!r}" for name, value in settings.items())
    moved = bridge("train", call=report.how_to_load, last_step=5, settings=given)
    assert (moved["start"], moved["samples"]) == (3, 6)
    assert moved["rates"] == stayed["rates"][3:]
    assert moved["losses"] == pytest.approx(stayed["losses"][3:], abs=NOISE)
