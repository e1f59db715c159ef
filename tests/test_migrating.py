"""Runs each command of docs/migrating.md on a checkpoint of the kind that its row is about."""

import re
import tarfile
from pathlib import Path

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support import adapters, fp8, models, samples, slime_runs
from support.command import run

import weightferry

PAGE = (Path(__file__).parents[1] / "docs/migrating.md").read_text()
ROWS = [row for row in PAGE.splitlines() if re.match(r"\| (?!You ran)", row)]
COMMANDS = sorted({re.search(r"\| `weightferry ([^`]+)` \|$", row)[1] for row in ROWS})

# For a word of the page: the archive, the sample, and the path that the vendor's script takes.
SAMPLES = {
    "RANK_FILES": ("megatron", "torch_mixtral_groupedmlp_tp2_v012", "."),
    "LEGACY_RUN": ("megatron", "legacy_llama_mha_tp2pp2_v004", "."),
    "BRIDGE_RUN": ("megatron", "bridge_llama_v080", "."),
    "VERL_MEGATRON_ACTOR": ("forks", "verl_megatron_actor", "."),
    "SWIFT_RUN": ("forks", "ms_swift_args_without_sizes", "."),
    "NEMO_RUN": ("nemo", "mixtral", "."),
    "NEMO_FILE": ("nemo", "nemo1_llama_torch_dist", "*.nemo"),
    "MDL_FILE": ("cerebras", "cs210_llama3_bf16", "*.mdl"),
    "OLD_MDL_FILE": ("cerebras", "cs20_gpt2", "*.mdl"),
    "FSDP_WEIGHTS": ("trainers", "trainer_fsdp2", "*/pytorch_model_fsdp_0"),
    "DCP_FOLDER": ("more_trainers", "dcp_tp", "."),
    "DEEPSPEED_RUN": ("trainers", "deepspeed_zero3", "checkpoint-*"),
    "VERL_FSDP_ACTOR": ("trainers", "verl_fsdp2", "*/actor"),
    "TITAN_RUN": ("trainers", "torchtitan_llama3", "step-*"),
    "AUTOMODEL_RUN": ("trainers", "automodel_safetensors", "."),
    "VEOMNI_RUN": ("trainers", "veomni", "checkpoints/global_step_*"),
    "META_RELEASE": ("trainers", "meta_llama3", "."),
    "MISTRAL_RELEASE": ("trainers", "mistral_consolidated", "."),
}


# Each of these functions gives the paths for the words of a command, and under "expected" a folder
# with the right model. Where only the framework's logits are known, it gives those as "logits".
def sample(word):
    archive, name, pattern = SAMPLES[word]
    folder = samples.folders(archive)[name]
    return {
        word: next(folder.glob(f"checkpoint/{pattern}".removesuffix("/."))),
        "PARAMS": next(folder.glob("checkpoint/*.yaml"), None),
        "BASE": folder / "expected_hf",
        "expected": folder / "expected_hf",
    }


def hugging_face(folder):
    return dict.fromkeys(["HF", "expected"], models.save(folder))


def mixtral(folder):
    return dict.fromkeys(["MIXTRAL_HF", "expected"], models.save(folder, "mixtral"))


def bridge_lora(folder):
    saved = samples.folders("forks")["bridge_expert_lora_etp2"]
    return {"BRIDGE_LORA": saved / "checkpoint", "BASE": saved / "base", "logits": saved}


def slime_run(folder):
    name = "qwen3_5_text_tp2_v06"
    slime_runs.with_modules_of_transformers(name, "qwen3_5", folder)
    base = samples.folders("families")[name] / "expected_hf"
    return {"SLIME_RUN": folder / "iter_0000001", "BASE": base, "expected": base}


def megatron_deepspeed_run(folder):
    saved = samples.folders("megatron_deepspeed")["new_gpt_pipeline_tp2"]
    return {
        "MEGATRON_DEEPSPEED_RUN": saved / "checkpoint/global_step0",
        "TOKENIZER": models.save_tokenizer(folder, 50),
        "logits": saved,
    }


def nemo_1_run(folder):
    saved = samples.folders("nemo")["nemo1_llama_single_ckpt"]
    with tarfile.open(saved / "checkpoint/model.nemo") as archive:
        archive.extractall(folder, filter="data")
    step = {
        "state_dict": torch.load(folder / "model_weights.ckpt", weights_only=False),
        "hyper_parameters": {"cfg": yaml.safe_load((folder / "model_config.yaml").read_text())},
    }
    (steps := folder / "checkpoints").mkdir()
    torch.save(step, steps / "megatron_gpt--step=5.ckpt")
    expected = saved / "expected_hf"
    tokenizer = models.save_tokenizer(folder / "tokenizer", models.config(expected)["vocab_size"])
    return {"NEMO_1_RUN": steps, "TOKENIZER": tokenizer, "expected": expected}


def fp8_release(folder):
    release, expected = (models.save(folder / name, "deepseek_v3") for name in ("fp8", "bf16"))
    block, stored, values = (16, 16), {}, {}
    for name, weight in models.weights(release).items():
        if name.endswith("proj.weight"):
            stored[name], stored[f"{name}_scale_inv"] = pair = fp8.quantised(weight, block)
            values[name] = fp8.dequantised(*pair, block).bfloat16()
    models.edit_weights(release, stored)
    models.edit_config(
        release, quantization_config={"quant_method": "fp8", "weight_block_size": block}
    )
    models.edit_weights(expected, values)
    return {"FP8_RELEASE": release, "expected": expected}


def peft_adapter(folder):
    base = models.save(folder / "base", dtype=torch.float32)
    adapters.train(base, adapter := folder / "adapter")
    merged = peft.PeftModel.from_pretrained(models.load(base), adapter).merge_and_unload()
    merged.save_pretrained(folder / "merged")
    return {"BASE": base, "ADAPTER": adapter, "expected": folder / "merged"}


MAKERS = {
    "HF": hugging_face,
    "MIXTRAL_HF": mixtral,
    "BRIDGE_LORA": bridge_lora,
    "SLIME_RUN": slime_run,
    "MEGATRON_DEEPSPEED_RUN": megatron_deepspeed_run,
    "NEMO_1_RUN": nemo_1_run,
    "FP8_RELEASE": fp8_release,
    "ADAPTER": peft_adapter,
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_of_the_table_gives_the_right_model(command, tmp_path, out):
    words = command.split()
    (kind,) = (word for word in words if word in SAMPLES | MAKERS)
    paths = sample(kind) if kind in SAMPLES else MAKERS[kind](tmp_path / "in")
    paths["OUT"] = out
    shown = run(*(paths[word] if word.isupper() else word for word in words)).stdout

    if words[0] == "diff":
        assert "same model" in shown.lower()
    elif "logits" in paths:
        assert_same_logits(out, paths)
    else:
        assert_same_weights(out, paths["expected"], words)
    if "--training-state" in words:
        assert weightferry.open(out).training_state.step == 2


def assert_same_weights(out, expected, words):
    tolerance = {}
    if "ADAPTER" in words:  # peft sums in another order
        tolerance = {"atol": 1e-7}
    elif {"DEEPSPEED_RUN", "VERL_FSDP_ACTOR"} & set(words):  # one side is rounded to bfloat16
        tolerance = {"rtol": 0.004, "atol": 3e-8}
    compared = weightferry.diff(expected, out, **tolerance)
    assert compared.weights_compared
    assert not compared.weights
    # Some frameworks do not record the length.
    assert {setting.name for setting in compared.settings} <= {"max_position_embeddings"}


def assert_same_logits(out, paths):
    theirs = load_file(paths["logits"] / "logits.safetensors")
    if "BRIDGE_LORA" in paths:
        source, options, tolerance = paths["BASE"], {"lora": out}, 1e-5
    else:
        source, options, tolerance = out, {}, 0.03  # the fork computed in bfloat16
    weightferry.convert(source, served := out.with_name("served"), dtype="float32", **options)
    found = models.logits(served, theirs["input_ids"][0])
    assert models.error(found, theirs["logits"][0].numpy()) < tolerance
