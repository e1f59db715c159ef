"""The frameworks judge how rank files divide each kind of block. A round trip could not."""

import functools
import shutil

import pytest
import torch
import transformers
from judges import RejectedError
from safetensors.torch import save_file
from support import edited_samples, family_samples, models
from support.rank_cases import OF_BRIDGE, OF_MEGATRON_LM, Case
from support.training import TOLERANCE

import weightferry
from weightferry.formats.megatron.format import PerRank
from weightferry.model.blocks import KINDS

SAMPLES = family_samples.by_name()
IDS = [token % 90 for token in models.IDS]  # the samples have no more
CRITIC = Case("critic", {"tp": 2, "pp": 2, "ep": 2, "etp": 1})
# No class of Megatron has a place for these, as the tests of their families show.
NOT_IN_MEGATRON = {"VisionTower", "ValueHead", "DensePrediction"}
NOT_IN_MEGATRON |= {"MixedPredictionInput", "PredictionMix"}


@pytest.fixture(scope="module")
def source_of(saved, tmp_path_factory):
    """A case's Hugging Face folder. Beside it, `inputs` has the arguments of a forward pass."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name) / "hf"
        save_file({"input_ids": torch.tensor([IDS])}, folder.parent / "inputs")
        if name == CRITIC.model:
            auto = transformers.AutoModelForTokenClassification
            models.randomised(auto.from_pretrained(saved("qwen3_moe"))).save_pretrained(folder)
        elif name == "qwen4_exp":
            edited_samples.save_whole_qwen4(folder)
            shutil.copyfile(SAMPLES["qwen3_5_moe"] / "logits.safetensors", folder.parent / "inputs")
        elif name in SAMPLES:
            shutil.copytree(SAMPLES[name] / "expected_hf", folder)
            shutil.copyfile(SAMPLES[name] / "logits.safetensors", folder.parent / "inputs")
            edited_samples.add_twelfth_expert(folder)
        else:
            shutil.copytree(saved(name), folder)
        if name == "deepseek_v4":
            edited_samples.add_prediction_layer_of_deepseek_v4(folder)
        elif name == "glm5_next":
            edited_samples.add_prediction_layer_of_glm5_next(folder)
        return folder

    return make


def to_ranks(source, out, layout):
    """The report's way to load the output, and the number of processes that it needs."""
    report = weightferry.convert(source, out, "megatron-torch", dtype="float32", **layout)
    return report.how_to_load, PerRank(legacy_model=False, **layout).layout.processes()


def assert_comes_back(source, run, back, **options):
    weightferry.convert(run, back, dtype="bfloat16", **options)
    compared = weightferry.diff(source, back)
    assert (compared.settings, compared.weights) == ([], [])


@pytest.mark.parametrize("case", OF_MEGATRON_LM, ids=str)
def test_megatron_lm_trains_on_them_and_saves_them_again(case, source_of, tmp_path, out, megatron):
    source = source_of(case.model)
    command, ranks = to_ranks(source, out, case.layout)
    script, _, flags = command.partition(" ")
    assert script == ("pretrain_hybrid.py" if "nemotron" in case.model else "pretrain_gpt.py")
    megatron("validate", flags=flags, world_size=ranks)
    found = megatron("train", flags=flags, ids=IDS, ranks=ranks)["logits"]
    assert models.error(found, models.logits(source, IDS)) < TOLERANCE

    megatron("resave", flags=f"{flags} --save {tmp_path / 'run'} --save-interval 1", ranks=ranks)
    assert_comes_back(source, tmp_path / "run", tmp_path / "back", base=source)


@pytest.mark.parametrize("case", OF_BRIDGE, ids=str)
def test_each_rank_of_bridge_has_its_files_tensors(case, source_of, tmp_path, out, bridge_engine):
    source, whole, resaved = source_of(case.model), tmp_path / "whole", tmp_path / "resaved"
    statements, ranks = to_ranks(source, out, case.layout)
    inputs = source.parent / "inputs"
    weightferry.convert(source, whole, "megatron", dtype="float32")
    found = bridge_engine(
        "compare_ranks",
        statements=statements,
        whole=whole / "release",
        resaved=resaved,
        inputs=inputs,
        ranks=ranks,
    )
    assert found["wrong"] == []
    # In a few samples float32 alone rounds by 2e-5. The comparison above is exact.
    assert models.error(found["logits"], models.logits_for(source, inputs)) < 1e-4

    assert_comes_back(source, out, tmp_path / "back")
    shutil.copy(out / "release/run_config.yaml", resaved / "iter_0000007")
    corrected = ["post_norm_eps", "value_norm"]  # by the printed statements
    assert_comes_back(source, resaved, tmp_path / "theirs", base=source, accept=corrected)


def test_bridge_gives_the_scores_of_a_critic(source_of, tmp_path, out, bridge_engine):
    source = source_of(CRITIC.model)
    statements, ranks = to_ranks(source, out, CRITIC.layout)
    found = bridge_engine(
        "output_of_ranks", statements=statements, inputs=source.parent / "inputs", ranks=ranks
    )
    auto = transformers.AutoModelForTokenClassification
    expected = auto.from_pretrained(source, dtype=torch.float32)(torch.tensor([IDS])).logits[0]
    assert models.error(found, expected.detach().numpy()) < TOLERANCE
    (out / "release/weightferry.json").unlink()
    assert_comes_back(source, out, tmp_path / "back")


@pytest.mark.parametrize(
    ("name", "option", "complaint"),
    [
        ("deepseek_v4", "tp", "only supports TP size 1"),
        ("qwen4_exp_text", "pp", "requires PP=CP=1"),
        ("gemma4_text", "pp", "PP=1 only"),
        ("qwen3_vl_moe_tp2", "pp", "should on the first pp-stage"),
    ],
)
def test_we_refuse_what_bridge_refuses(name, option, complaint, source_of, out, bridge_engine):
    with pytest.raises(weightferry.UsageError, match=f"--{option} 1"):
        to_ranks(source_of(name), out, {option: 2})

    statements, _ = to_ranks(source_of(name), out, {})
    key = {"tp": "tensor", "pp": "pipeline"}[option] + "_model_parallel_size"
    config = out / "release/run_config.yaml"
    config.write_text(config.read_text().replace(f" {key}: 1", f" {key}: 2"))
    statements = statements.replace(f"{key}=1", f"{key}=2")
    # A stage that Bridge does build has no file, so the statements end before they look for it.
    statements = statements.partition("; saved = ")[0] + "; torch.distributed.barrier()"
    with pytest.raises(RejectedError, match=complaint):
        bridge_engine("output_of_ranks", statements=statements, inputs=None, ranks=2)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_kind_of_block_has_a_judge(kind, source_of, out):
    """If this fails for a new kind, add a model that has it to `support/rank_cases.py`."""
    cases = [c for c in (*OF_MEGATRON_LM, *OF_BRIDGE, CRITIC) if kind in _kinds(source_of(c.model))]
    assert bool(cases) != (kind.__name__ in NOT_IN_MEGATRON)
    for option in ("tp", "pp", "ep"):
        if not any(case.layout.get(option) == 2 for case in cases):
            for case in cases:
                with pytest.raises(weightferry.UsageError, match=r"which has no \w+ parallelism"):
                    to_ranks(source_of(case.model), out, {option: 2})


@functools.cache
def _kinds(source):
    return weightferry.open(source).architecture.kinds
