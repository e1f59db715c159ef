"""`--base` supplies what a run's settings cannot state, or never meant."""

import shutil

import pytest
from support import models, samples
from support.runs import as_trained, copy_sample, edit_args

import weightferry
from weightferry import RefusedError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.fixture
def run(tmp_path):
    """A Llama that Megatron 0.9 trained, on 16 tokens of a declared 64."""
    return copy_sample("scaling_only_in_code", tmp_path / "run")


@pytest.fixture
def base(tmp_path):
    """The same model with Llama 3's scaling and a length of 16,384."""
    sample = samples.folders("forks")["scaling_only_in_code"]
    return shutil.copytree(sample / "expected_hf", tmp_path / "base")


def architecture(source, **options):
    return weightferry.open(source, **options).architecture


def test_a_run_that_could_state_the_scaling_and_did_not_keeps_none(run, base):
    opened = weightferry.open(edit_args(run, use_rope_scaling=False), base=base)
    assert opened.architecture.rope_scaling is None
    assert "The checkpoint's value is kept" in "".join(opened.notes)


def test_the_base_gives_a_kind_or_a_factor_that_the_release_has_no_flag_for(run, base):
    edit_args(run, use_rope_scaling=True)  # as in 0.10, which has no factor
    models.edit_config(base, rope_scaling=models.config(base)["rope_scaling"] | {"factor": 32.0})
    assert architecture(run, base=base).rope_scaling.factor == 32
    edit_args(run, use_rope_scaling=False)
    models.edit_config(base, rope_scaling=YARN)
    assert architecture(run, base=base) == architecture(base)
    assert architecture(run, base=base, set={"rope_scaling": None}).rope_scaling is None


def test_the_base_gives_a_rope_base_and_a_window_that_the_release_has_no_flag_for(run, base):
    models.edit_config(base, model_type="mistral", sliding_window=32)
    assert architecture(edit_args(run, "rotary_base"), base=base) == architecture(base)


def test_a_window_beyond_the_runs_length_comes_back_with_the_bases_length(run, base):
    models.edit_config(base, model_type="mistral", sliding_window=4096)
    assert architecture(edit_args(run, window_size=None), base=base) == architecture(base)


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"max_position_embeddings": 4096}, 16384),
        ({"max_position_embeddings": 65536}, 65536),
    ],
)
def test_a_run_may_lengthen_the_context_but_not_shorten_it(changes, length, run, base):
    edit_args(run, **changes)
    assert architecture(run, base=base).max_position_embeddings == length
    chosen = {"max_position_embeddings": 100}
    assert architecture(run, base=base, set=chosen).max_position_embeddings == 100


def test_slimes_placeholder_is_never_taken_for_a_length(run, base):
    edit_args(run, hf_checkpoint="base", max_position_embeddings=4096, seq_length=4096)
    models.edit_config(base, max_position_embeddings=2048, rope_scaling=None)
    assert architecture(run, base=base).max_position_embeddings == 2048
    assert "placeholder" in "".join(weightferry.open(run).notes)


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "nemo", "cerebras"])
def test_a_base_in_any_format_gives_the_same_export(to, saved, tmp_path, out):
    original = saved("mistral")
    weightferry.convert(original, tmp_path / "base", to)
    weightferry.convert(original, tmp_path / "run", "megatron-torch")
    run = edit_args(as_trained(tmp_path / "run"), max_position_embeddings=32)
    weightferry.convert(run, out, base=tmp_path / "base")
    models.assert_same_weights(out, original)
    assert models.settings(out) == models.settings(original)
    assert models.contents(out)["tokenizer.json"] == models.contents(original)["tokenizer.json"]


def test_a_base_needs_only_its_config(run, base):
    (base / "model.safetensors").unlink()
    assert architecture(run, base=base / "config.json").max_position_embeddings == 16384


def test_a_base_that_is_itself_in_doubt_is_refused(run):
    doubtful = samples.folders("forks")["unknown_softcap"] / "checkpoint"
    with pytest.raises(RefusedError, match=r"(?s)--base.*--accept final_logit_softcapping"):
        weightferry.open(run, base=doubtful)
    assert not weightferry.open(run, base=doubtful, accept=["final_logit_softcapping"]).refusals


def test_verls_own_config_and_tokenizer_win_over_the_base(tmp_path, out):
    actor = copy_sample("verl_megatron_actor", tmp_path / "actor")
    models.save_tokenizer(actor / "huggingface", 197)
    models.edit_config(actor / "huggingface", rope_theta=5e6)
    base = samples.folders("forks")["verl_megatron_actor"] / "expected_hf"
    weightferry.convert(actor / "dist_ckpt", out, base=base)
    models.assert_same_weights(out, base)
    assert architecture(out).rope_theta == 5e6
    assert (out / "tokenizer.json").exists()


@pytest.mark.parametrize("to", ["megatron", "nemo", "cerebras"])
@pytest.mark.parametrize("run_format", ["fsdp", "hf"])
def test_any_base_describes_a_run_without_a_config(run_format, to, saved, tmp_path, out):
    weightferry.convert(saved("mistral"), base := tmp_path / "base", to)
    weightferry.convert(saved("mistral"), run := tmp_path / "run", run_format)
    (run / "config.json").unlink()
    weightferry.convert(run, out, "hf", base=base)
    assert weightferry.diff(out, saved("mistral")).same


def test_the_token_ids_of_a_runs_own_config_win(llama, saved, out):
    models.edit_config(llama, pad_token_id=7, eos_token_id=[2, 9])
    weightferry.convert(llama, out, base=saved("llama"))
    assert (models.config(out)["pad_token_id"], models.config(out)["eos_token_id"]) == (7, [2, 9])


@pytest.mark.parametrize("place", ["checkpoint-2", "."])
def test_a_tokenizer_that_a_trainer_saved_without_a_config_wins(place, tmp_path, out):
    sample = samples.folders("trainers")["trainer_fsdp2"]
    run = shutil.copytree(sample / "checkpoint", tmp_path / "run")
    base = shutil.copytree(sample / "expected_hf", tmp_path / "base")
    models.save_tokenizer(base, 50)
    models.save_tokenizer(run / place, 52)
    weightferry.convert(run, out, base=base)
    assert models.contents(out)["tokenizer.json"] == (run / place / "tokenizer.json").read_bytes()


def test_code_that_only_the_base_has_comes_along(llama, saved, tmp_path, out):
    models.edit_config(llama, auto_map={"AutoModelForCausalLM": "mine.Mine"})
    (llama / "mine.py").write_text("from transformers import LlamaForCausalLM as Mine\n")
    weightferry.convert(llama, run := tmp_path / "run", "fsdp")
    (run / "mine.py").unlink()
    weightferry.convert(run, out, base=llama)
    assert (out / "mine.py").is_file()
