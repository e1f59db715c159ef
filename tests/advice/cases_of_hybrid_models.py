"""Advice for the models that only Megatron's hybrid model or a class of Bridge holds."""

from support import slime_runs

from advice.following import Refused
from advice.inputs import edit_json

QWEN = "qwen3_5_text_tp2_v06"


def _original(make, name):
    return make.sample(f"families/{name}", "expected_hf")


def _ranks_of(make, name, *flags):
    return Refused(make.convert(_original(make, name), "--to", "megatron-torch", *flags))


def prediction_layer_that_megatron_lacks(make):
    from support import edited_samples  # it imports torch

    source = edited_samples.add_prediction_layer_of_ernie(_original(make, "ernie4_5_moe"))
    return Refused(make.convert(source, "--to", "megatron"))


def language_model_that_megatron_holds_only_with_its_tower(make):
    return Refused(make.convert(_original(make, "glm5_next"), "--to", "megatron", "--text-only"))


def legacy_model_of_a_class_of_bridge(make):
    return Refused(make.convert(_original(make, "qwen4_exp_text"), "--to", "megatron-legacy"))


def local_layers_of_a_class_of_bridge(make):
    return _ranks_of(make, "gemma3_text", "--transformer-impl", "local")


def virtual_stages_of_a_class_of_bridge(make):
    return _ranks_of(make, "exaone4", "--pp", 2, "--vp", 2)


def parallelism_that_a_class_of_bridge_lacks(make):
    return _ranks_of(make, "deepseek_v4", "--tp", 2)


def divided_experts_with_biases(make):
    return Refused(make.convert(_original(make, "gpt_oss"), "--to", "megatron-torch", "--tp", 2))


def virtual_stages_of_a_hybrid_model(make):
    source = _original(make, "nemotron_h")
    return Refused(make.convert(source, "--to", "megatron-torch", "--pp", 2, "--vp", 2))


def unknown_letter_in_a_pattern(make):
    source = edit_json(_original(make, "nemotron_h_moe_tp2"), hybrid_override_pattern="MEMxE")
    return Refused(make.convert(source), {"VALUE": "MEM*E"})


def pattern_of_another_length(make):
    run = make.sample("families/nemotron_h_moe_tp2_v06")
    (file,) = run.rglob("run_config.yaml")
    file.write_text(file.read_text().replace("  num_layers: 5", "  num_layers: 6"))
    return Refused(make.convert(run), {"--set": "num_layers=5"})


def delta_nets_of_slime(make):
    run = slime_runs.with_modules_of_transformers(QWEN, "qwen3_5", make.new())
    return Refused(make.convert(run), {"--base": _original(make, QWEN), "N": 8})


def gated_norm_of_slime(make):
    return Refused(make.convert(slime_runs.with_keys_of_megatron(QWEN, make.new(), centred=True)))
