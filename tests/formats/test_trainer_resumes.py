"""The real Trainer resumes from what we write, by the call that the report prints."""

import pytest
import torch
from judges import Judge
from safetensors.torch import load_file
from support import models, samples

import weightferry
from weightferry.formats.trainers.optimizer import parameters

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
    """A run of 8 steps, which saved its third, and its losses."""
    folder = tmp_path_factory.mktemp("run")
    base = samples.folders("trainers")["trainer_fsdp2_tied"] / "expected_hf"
    call = f"""transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained({str(base)!r}),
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


@pytest.mark.parametrize("model_type", parameters.ORDERS)
def test_parameters_have_the_order_and_the_groups_of_transformers(model_type, tmp_path):
    from transformers import Trainer

    recipes = [name for name, (kind, _) in models.ALL_RECIPES.items() if kind == model_type]
    assert recipes
    for recipe in recipes:
        model = models.build(model_type, **models.ALL_RECIPES[recipe][1])
        model.save_pretrained(tmp_path / recipe)
        names = set(map(parameters.name_in_memory, models.weights(tmp_path / recipe)))
        order = parameters.in_order(names, model_type, recipe)
        assert order == [name for name, _ in model.named_parameters()]
        decayed = Trainer.get_decay_parameter_names(None, model)
        assert parameters.in_groups(order)[0] == [name for name in order if name in decayed]
