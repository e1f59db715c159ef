"""Commands that are refused with advice. Each public function here is one case."""

import json
import pickle
import shutil

import numpy as np

import weightferry
from advice.following import Refused
from advice.inputs import edit_json, edit_pickle, edit_weights, edit_yaml, with_key_renamed

NORM, HEAD = "model.norm.weight", "lm_head.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
RUN = "megatron/dist_llama_tp2pp2_distopt_v009"


# The settings of a Hugging Face source


def no_model_type(make):
    return Refused(make.convert(make.llama(model_type=None)))


def missing_size(make):
    return Refused(make.convert(make.llama(vocab_size=None)), {"VALUE": 79})


def size_that_is_no_number(make):
    return Refused(make.convert(make.llama(hidden_size="wide")), {"VALUE": 40})


def token_id_that_is_no_number(make):
    return Refused(make.convert(make.llama(bos_token_id="<s>")), {"VALUE": 1})


def impossible_sizes(make):
    source = make.llama(num_key_value_heads=3)
    return Refused(make.convert(source), {"--set": "num_key_value_heads=5"})


def two_rope_bases(make):
    source = make.llama(rope_parameters={"rope_theta": 5.0})
    return Refused(make.convert(source), {"VALUE": 5})


def two_rope_scalings(make):
    source = make.llama(rope_scaling=YARN, rope_parameters={"rope_type": "default"})
    return Refused(make.convert(source), {"VALUE": "null"})


def two_numbers_of_experts(make):
    return Refused(make.convert(edit_json(make.mixtral(), num_experts=8)), {"VALUE": 4})


def list_for_other_layers(make):
    source = make.llama(model_type="qwen3", layer_types=["full_attention"])
    norms = [f"model.layers.{n}.self_attn.{x}_norm.weight" for n in range(2) for x in "qk"]
    edit_weights(source, lambda _: dict.fromkeys(norms, np.ones(8, np.float16)))
    return Refused(make.convert(source), {"VALUE": "null"})


def several_settings_that_cannot_be_carried(make):
    scaling = {"type": "dynamic", "factor": 2.0}
    return Refused(make.convert(make.llama(is_causal=False, rope_scaling=scaling, hidden_act="x")))


def code_of_its_own(make):
    return Refused(
        make.convert(make.llama(auto_map={"AutoModel": "modeling_mine.Mine"}), "--to", "megatron")
    )


def setting_of_another_class(make):
    source = make.llama(model_type="smollm3", no_rope_layers=[1, 0])
    return Refused(make.convert(source, "--set", "model_type=llama"))


def length_beyond_yarn(make):
    run = make.converted(make.llama(rope_scaling=YARN), "cerebras")
    (run / "weightferry.json").unlink()
    return Refused(make.convert(run))


# Its tensors


def surplus_tensor(make):
    source = edit_weights(make.llama(), lambda tensors: {"value head[0]": tensors[NORM]})
    return Refused(make.convert(source), {"GLOB": "value*"}, not_for=("--set",))


def surplus_layer(make):
    knows = {"--set": "num_hidden_layers=2", "GLOB": "model.layers.1.*"}
    first = "--drop model.layers.1.input_layernorm.weight"  # only an example of a GLOB
    return Refused(make.convert(make.llama(num_hidden_layers=1)), knows, not_for=(first,))


def missing_layer(make):
    return Refused(make.convert(make.llama(num_hidden_layers=3)), {"--set": "num_hidden_layers=2"})


def other_shape(make):
    return Refused(make.convert(make.llama(intermediate_size=8)), {"--set": "intermediate_size=72"})


def tied_head_that_differs(make):
    return Refused(make.convert(make.llama(tie_word_embeddings=True)))


def _bare(make):
    source = make.llama(architectures=["LlamaModel"])
    return edit_weights(source, lambda _: {HEAD: None})


def no_head(make):
    return Refused(make.convert(_bare(make), "--to", "megatron"))


def two_dtypes_in_one_tensor(make):
    keys = "model.layers.0.self_attn.k_proj.weight"
    source = edit_weights(make.llama(), lambda tensors: {keys: tensors[keys].astype(np.float32)})
    return Refused(make.convert(source, "--to", "megatron"), {"--dtype": "float32"})


def overflow(make):
    source = edit_weights(make.llama(), lambda _: {NORM: np.full(40, 1e6, np.float32)})
    return Refused(make.convert(source, "--dtype", "float16"), {"--dtype": "bfloat16"})


def second_half_of_zeros(make):
    rows = {"model.embed_tokens.weight": np.ones((2**16, 40), np.float16), HEAD: None}
    source = edit_weights(make.llama(vocab_size=2**16, tie_word_embeddings=True), lambda _: rows)
    content = (file := source / "model.safetensors").read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    return Refused(make.convert(source))


# FP8


def infinity_in_fp8(make):
    name = "model.layers.0.mlp.up_proj.weight"
    source = edit_weights(make.llama(), lambda tensors: {name: tensors[name] + np.float16("inf")})
    return Refused(make.convert(source, "--dtype", "fp8"))


def fp8_source_for_megatron(make):
    source = make.converted(make.llama(), "hf", dtype="fp8")
    return Refused(make.convert(source, "--to", "megatron"))


def fp8_source_that_changes(make):
    source = make.converted(make.llama(), "hf", dtype="fp8")
    return Refused(make.convert(source, "--lora", make.adapter()))


def fp8_for_transposed_matrices(make):
    return Refused(make.convert(make.sample("cerebras/cs20_gpt2"), "--dtype", "fp8"))


# What the target can hold


def unknown_family(make):
    return Refused(make.convert(make.llama(), "--model", "lama"), {"--model": "llama"})


def unknown_model_of_the_model_zoo(make):
    command = make.convert(make.llama(), "--to", "cerebras", "--model", "lama")
    return Refused(command, {"--model": "llama"})


def family_that_needs_experts(make):
    return Refused(make.convert(make.llama(), "--model", "mixtral"))


def family_that_needs_other_weights(make):
    return Refused(make.convert(make.llama(), "--model", "qwen3"))


def release_that_lacks_a_feature(make):
    return Refused(make.convert(make.llama(rope_theta=5e5), "--to", "cs-2.0"))


def vision_tower(make):
    return Refused(make.convert(make.sample("nemo/llama4_maverick_a_nemo23"), "--to", "megatron"))


def nemo_without_a_tokenizer(make):
    command = make.convert(make.llama(), "--to", "nemo")
    return Refused(command, {"DIR": make.tokenizer()}, not_for=("--tokenizer hf://org/name",))


def rope_base_for_the_legacy_model(make):
    return Refused(make.convert(make.llama(rope_theta=5e5), "--to", "megatron-legacy"))


def rope_base_that_is_no_whole_number(make):
    return Refused(make.convert(make.llama(rope_theta=100.5), "--to", "megatron-torch"))


def tensor_parallelism_that_does_not_divide(make):
    return Refused(make.convert(make.mixtral(), "--to", "megatron-torch", "--tp", 3))


def expert_parallelism_that_does_not_divide(make):
    flags = "--to", "megatron-torch", "--tp", 2, "--etp", 3
    return Refused(make.convert(make.mixtral(), *flags))


def virtual_stages_without_a_pipeline(make):
    source = make.sample(RUN)
    return Refused(make.convert(source, "--to", "megatron-torch", "--vp", 2))


def stages_that_do_not_divide(make):
    knows = {"--first-stage-layers": 2, "--last-stage-layers": 2}
    return Refused(make.convert(make.sample(RUN), "--to", "megatron-torch", "--pp", 3), knows)


def uneven_stages_of_the_legacy_model(make):
    flags = "--to", "megatron-legacy", "--pp", 2, "--first-stage-layers", 1
    return Refused(make.convert(make.llama(), *flags))


# Cerebras sources


def _params_elsewhere(make):
    source = make.cerebras()
    return source, {"--config": (source / "params.yaml").rename(make.new())}


def no_params(make):
    source, knows = _params_elsewhere(make)
    return Refused(make.convert(source), knows)


def params_without_a_model(make):
    source, knows = _params_elsewhere(make)
    (source / "params.yaml").write_text("trainer: {}")
    return Refused(make.convert(source), knows)


def params_that_disagree(make):
    source = make.cerebras()
    edit_yaml(shutil.copy(source / "params.yaml", source / "other.yaml"), rope_theta=5.0)
    return Refused(make.convert(source), {"--config": source / "params.yaml"})


def heads_that_do_not_divide(make):
    return Refused(make.convert(make.cerebras(num_heads=3)), {"N": 5})


def rotary_dim_beyond_the_head(make):
    return Refused(make.convert(make.cerebras(rotary_dim=64)), {"N": 8})


def no_rotary_dim(make):
    return Refused(make.convert(make.cerebras(rotary_dim=None)), {"X.Y": "2.1"})


def field_that_the_release_ignores(make):
    source = make.cerebras("cs-2.0", rope_theta=5e5, pos_scaling_factor=2.0)
    return Refused(make.convert(source, "--from", "cs-2.0"))


def window_of_an_unknown_release(make):
    params = make.cerebras(attention_sliding_window_length=8) / "params.yaml"
    return Refused(["convert-config", params, "--output-dir", make.out])


def fields_that_cannot_be_carried(make):
    fields = {"attention_sink_tokens": 4, "my_field": 1, "nonlinearity": "liglu"}
    return Refused(make.convert(make.cerebras(**fields)))


# Megatron sources


def _with_second_step(make):
    run = make.sample(RUN)
    shutil.copytree(run / "iter_0000240", run / "iter_0000250")
    return run, run / "latest_checkpointed_iteration.txt"


def no_tracker(make):
    run, tracker = _with_second_step(make)
    tracker.unlink()
    return Refused(make.convert(run), {"--iteration": 240})


def tracker_of_a_missing_step(make):
    run, tracker = _with_second_step(make)
    tracker.write_text("7")
    return Refused(make.convert(run), {"--iteration": 240})


def half_written_step(make):
    run, tracker = _with_second_step(make)
    tracker.write_text("250")
    (run / "iter_0000250/metadata.json").unlink()
    return Refused(make.convert(run), {"--iteration": 240})


def wrong_format(make):
    return Refused(make.convert(make.llama(), "--from", "megatron"), not_for=("--iteration",))


def iteration_of_a_single_step(make):
    run, _ = _with_second_step(make)
    command = make.convert(run / "iter_0000240", "--iteration", 250)
    return Refused(command, {"--iteration": 250}, instead=make.convert(run))


def every_iteration_of_a_single_step(make):
    run = make.sample(RUN)
    command = make.convert(run / "iter_0000240", "--iteration", "all")
    return Refused(command, instead=make.convert(run))


def rope_base_that_the_legacy_model_ignores(make):
    run = make.sample("megatron/legacy_llama_te_norm_qkv_rope_base_v009")
    for file in run.rglob("model_optim_rng.pt"):  # from a fork's name to upstream's
        edit_pickle(file, lambda content: with_key_renamed(content, "rotary_base", "unused"))
        edit_pickle(file, lambda content: with_key_renamed(content, "rope_base", "rotary_base"))
    return Refused(make.convert(run))


def unknown_argument(make):
    return Refused(make.convert(make.sample("forks/unknown_softcap")))


def second_rope_base_inside_the_scaling(make):
    run = make.sample("forks/ms_swift_rope_scaling")
    old = "original_max_position_embeddings"
    for file in run.rglob("*.pt"):
        edit_pickle(file, lambda content: with_key_renamed(content, old, "rope_theta"))
    return Refused(make.convert(run), {"VALUE": 10000})


def norms_that_drifted(make):
    return Refused(make.convert(make.sample("forks/norm_one_bit_apart")))


def args_without_sizes(make):
    name = "forks/ms_swift_args_without_sizes"
    return Refused(make.convert(make.sample(name)), {"--base": make.sample(name, "expected_hf")})


def args_and_run_config_that_disagree(make):
    run = make.converted(make.llama(), "megatron")
    edit_yaml(run / "release/run_config.yaml", rotary_base=5)
    return Refused(make.convert(run), {"VALUE": 5})


def run_config_without_a_vocabulary(make):
    file = make.converted(make.llama(), "megatron") / "release/run_config.yaml"
    edit_yaml(file, vocab_size=None)
    return Refused(["convert-config", file, "--output-dir", make.out], {"N": 79})


def vocabulary_that_does_not_pad_to_the_rows(make):
    return Refused(make.convert(make.sample(RUN), "--vocab-size", 5))


def key_of_another_format(make):
    command = make.convert(make.converted(make.llama(), "megatron"))
    knows = {"--model": "mistral"}
    return Refused([*command, "--set", "model_type=mistral"], knows, instead=command)


def base_of_another_architecture(make):
    command = make.convert(make.sample(RUN))
    knows = {"--tokenizer": make.tokenizer()}
    return Refused([*command, "--base", make.mixtral()], knows, instead=command)


def _with_features_recorded(make, base, **features):
    source = make.converted(base, "cerebras")
    record = json.loads((file := source / "weightferry.json").read_text())
    file.write_text(json.dumps(record | {"features": features}))
    return Refused(make.convert(source), {"--base": base}, first=file.unlink)


def damaged_record(make):
    return _with_features_recorded(make, make.llama(), vocab_size=7)


def bias_that_was_added_and_then_trained(make):
    names = [f"model.layers.{n}.self_attn.{x}_proj.bias" for n in range(2) for x in "qkvo"]
    biases = dict.fromkeys(names, np.ones(40, np.float16))
    base = edit_weights(make.llama(attention_bias=True), lambda _: biases)
    return _with_features_recorded(make, base, qkv_bias={"original": False, "written": True})


def llama_4_trained_without_chunks(make):
    base = make.sample("nemo/llama4_text_a", "expected_hf")
    edit_json(base, attention_chunk_size=8, use_qk_norm=False)
    return Refused(make.convert(make.converted(base, "megatron"), "--set", "seq_length=64"))


def llama_4_trained_in_nemo(make):
    run = make.sample("nemo/llama4_text_a")
    edit_pickle(run / "weights/common.pt", lambda _: pickle.dumps({"global_step": 5}, 2))
    return Refused(make.convert(run))


def tower_trained_in_nemo(make):
    run = make.sample("nemo/llama4_maverick_a_nemo23")
    edit_pickle(run / "weights/common.pt", lambda _: pickle.dumps({"global_step": 5}, 2))
    return Refused(make.convert(run))


def _trained_in_bridge(make, model):
    run = make.converted(model, "megatron")
    (run / "release/weightferry.json").unlink()
    edit_pickle(run / "release/common.pt", lambda _: pickle.dumps({"iteration": 5}, 2))
    return run


def gemma_trained_in_bridge(make):
    model = make.sample("families/gemma3_text", "expected_hf")
    return Refused(make.convert(_trained_in_bridge(make, model)))


# Adapters


def peft_adapter_as_the_source(make):
    return Refused(make.convert(make.adapter()), instead=make.convert(make.llama()))


def adapter_where_a_model_is_needed(make):
    return Refused(["diff", make.adapter(), make.llama()], instead=make.convert(make.llama()))


def adapter_for_another_format(make):
    name = "forks/bridge_expert_lora_etp2"
    command = make.convert(make.sample(name), "--to", "megatron")
    merging = make.convert(make.sample(name, "base"), "--to", "megatron")
    return Refused(command, instead=merging)


def adapter_beside_the_model(make):
    return Refused(make.convert(make.adapter(make.llama())))


def adapter_that_changed_its_base(make):
    return Refused(make.convert(make.llama(), "--lora", make.adapter(init_lora_weights="pissa")))


def adapter_for_another_rope_base(make):
    name = "forks/bridge_expert_lora_etp2"
    base = edit_json(make.sample(name, "base"), rope_theta=5.0, rope_parameters=None)
    trained = weightferry.open(make.sample(name, "base")).architecture.rope_theta
    return Refused(make.convert(base, "--lora", make.sample(name)), {"VALUE": trained})


def adapter_for_a_model_with_scales(make):
    adapter = make.sample(name := "forks/bridge_expert_lora_etp2")
    edit_yaml(next(adapter.glob("**/run_config.yaml")), softmax_scale=0.01)
    return Refused(make.convert(adapter), {"--base": make.sample(name, "base")})


def adapter_for_experts_under_a_dense_family(make):
    adapter = make.sample("forks/bridge_expert_lora_etp2")
    return Refused(make.convert(adapter, "--model", "llama"), {"--model": "qwen3_moe"})


def adapter_for_a_part_of_a_fused_matrix(make):
    base, adapter = make.llama(), make.adapter()
    command = make.convert(adapter, "--base", base, "--model", "phi3")
    return Refused(command, {"--lora": adapter}, instead=make.convert(base, "--model", "phi3"))


def adapter_with_a_whole_expert(make):
    base, adapter = make.mixtral(), make.adapter(width=32, modules_to_save=["w1"])
    expert = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1.weight"
    edit_weights(adapter, lambda _: {expert: np.ones((56, 32), np.float32)})
    command = make.convert(adapter, "--base", base)
    return Refused(command, {"--lora": adapter}, instead=make.convert(base))


# The destination, and the other commands


def occupied_destination(make):
    make.converted(make.mixtral(), "hf").rename(make.out)
    return Refused(make.convert(make.llama()))


def occupied_file(make):
    file = make.llama() / "config.json"
    (file.parent / "config_to_hf.json").write_text("{}")
    return Refused(["convert-config", file], {"--output-dir": make.out})


def remote_folder_for_a_config(make):
    command = ["convert-config", make.llama() / "config.json", "--output-dir", "memory://x"]
    return Refused(command, {"--output-dir": make.out})


def export_of_a_step_with_other_options(make):
    command = make.convert(make.sample(RUN), "--iteration", "all")
    weightferry.convert(command[1], make.out, iteration="all", dtype="float16")
    return Refused(command)


def _check(make, source, *flags):
    """Only these need torch, as the command itself does."""
    (text := make.new()).write_text("w1 w2 w99 " * 20)
    return ["check", source, "--text", text, *flags]


def check_without_a_head(make):
    return Refused(_check(make, _bare(make), "--tokenizer", make.tokenizer()))


def check_without_a_tokenizer(make):
    return Refused(_check(make, make.llama()), {"--tokenizer": make.tokenizer()})


def check_with_a_tokenizer_of_another_model(make):
    shutil.copytree(make.tokenizer(100), source := make.llama(), dirs_exist_ok=True)
    return Refused(_check(make, source), {"--tokenizer": make.tokenizer()})


def second_side_of_a_diff(make):
    whole, lacking = make.llama(), make.llama(vocab_size=None)
    case = Refused(["diff", whole, lacking], {"VALUE": 79}, instead=["diff", lacking, whole])
    assert case.message().endswith("so name this one first.")
    return case
