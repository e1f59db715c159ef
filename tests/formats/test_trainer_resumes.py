"""The real Trainer resumes from what we write, by the call that the report prints."""

import pytest
import torch
from judges import Judge
from safetensors.torch import load_file
from support import family_samples, samples

import weightferry
from weightferry.model.training import Schedule

TARGETS = [("hf", 1), ("fsdp", 2)]


@pytest.fixture(scope="module")
def trainer():
    with Judge("trainer") as judge:
        yield judge


def in_memory(saved, slot):
    """The expected tensors have each expert apart, as transformers saves them."""
    tensors = {k.partition("/")[2]: t for k, t in saved.items() if k.startswith(f"{slot}/")}
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        prefix = name.removesuffix("0.down_proj.weight")
        count = sum(key.startswith(prefix) for key in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{e}.{part}_proj.weight") for e in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}
    return {f"{slot}/{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("to", "ranks"), TARGETS)
@pytest.mark.parametrize("name", ["megatron_dp_reshardable_pp", "megatron_dp_reshardable_moe"])
def test_trainer_loads_megatrons_state_exactly(name, to, ranks, trainer, tmp_path, out):
    sample, loaded = samples.folders("trainers")[name], tmp_path / "loaded.safetensors"
    report = weightferry.convert(sample / "checkpoint", out, to, training_state=True)
    result = trainer("run", call=report.how_to_load, last_step=3, loaded=loaded, ranks=ranks)
    assert result["adam_steps"] == [3]
    saved, found = load_file(sample / "expected_optimizer.safetensors"), load_file(loaded)
    for slot in ("master", "exp_avg", "exp_avg_sq"):
        for key, tensor in in_memory(saved, slot).items():
            assert torch.equal(found[key], tensor), key


@pytest.fixture(scope="module")
def never_moved(trainer, tmp_path_factory):
    base = samples.folders("trainers")["trainer_fsdp2_tied"] / "expected_hf"
    return trained(trainer, base, tmp_path_factory.mktemp("run"))


def trained(trainer, base, folder):
    """A run of 8 steps, which saved its third, and its losses."""
    call = f"""transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained({str(base)!r}, dtype="float32"),
        transformers.TrainingArguments(
            {str(folder)!r}, max_steps=8, save_steps=3, per_device_train_batch_size=6,
            learning_rate=0.02, warmup_steps=2, lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={{"min_lr": 0.002}}, weight_decay=0.1, adam_beta2=0.9,
        ),
        train_dataset=data,
    ).train()"""
    return folder, trainer("run", call=call, last_step=8)["losses"]


@pytest.mark.parametrize(("to", "ranks"), TARGETS)
def test_a_moved_run_has_the_losses_of_one_that_stayed(to, ranks, never_moved, trainer, tmp_path):
    run, losses = never_moved
    weightferry.convert(run, tmp_path / "megatron", "megatron", iteration=3, training_state=True)
    report = weightferry.convert(tmp_path / "megatron", tmp_path / to, to, training_state=True)
    moved = trainer("run", call=report.how_to_load, last_step=8, ranks=ranks)["losses"]
    assert moved == pytest.approx(losses[3:], rel=1e-5)


@pytest.mark.parametrize("name", ["nemotron_h", "gemma4_text_per_layer"])
def test_so_has_a_run_of_a_class_with_names_of_its_own(name, trainer, tmp_path, out):
    base = family_samples.by_name()[name] / "expected_hf"
    run, losses = trained(trainer, base, tmp_path / "run")
    weightferry.convert(run, tmp_path / "megatron", "megatron", iteration=3, training_state=True)
    report = weightferry.convert(tmp_path / "megatron", out, training_state=True, verify=True)
    moved = trainer("run", call=report.how_to_load, last_step=8)["losses"]
    assert moved == pytest.approx(losses[3:], rel=1e-5)


@pytest.mark.parametrize("style", ["linear", "cosine"])
def test_the_log_of_a_sharded_run_shows_its_schedule(style, trainer, tmp_path):
    base = samples.folders("trainers")["trainer_fsdp2_tied"] / "expected_hf"
    call = f"""transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained({str(base)!r}),
        transformers.TrainingArguments(
            {str(tmp_path)!r}, max_steps=20, save_steps=2, learning_rate=0.02, warmup_steps=3,
            lr_scheduler_type={style!r}, fsdp=True,
            fsdp_config={{"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}},
        ),
        train_dataset=data,
    ).train()"""
    trainer("run", call=call, last_step=6, ranks=2)
    assert not list(tmp_path.rglob("training_args.bin"))
    warming, falling = (
        weightferry.open(tmp_path, iteration=step, base=base).training_state.settings
        for step in (2, 6)
    )
    assert (warming.schedule, warming.peak_lr) == (None, 0.02)
    assert falling.schedule == Schedule(style=style, peak_lr=0.02, warmup_steps=3, decay_steps=20)
