"""transformers and PEFT judge the dense families whose layers differ from Llama's."""

import json

import pytest
from support import adapters, family_samples, models

import weightferry
from weightferry.dialects.hf import config, spelling

SAMPLES = family_samples.by_name()
CASES = [
    *("gemma3_text", "gemma4_text", "gemma4_text_moe", "gemma4_text_per_layer", "exaone4"),
    *("gemma3_irregular", "gemma4_shared", "olmo3_yarn", "smollm3_windows", "phi3_longrope"),
]
# More tokens than the windows, and than the length from which LongRoPE takes its long factors.
IDS = [number for number in models.IDS if 3 < number < 90] * 2


@pytest.fixture(params=CASES)
def source(request, saved, tmp_path):
    name = request.param
    given = SAMPLES[name] / "expected_hf" if name in SAMPLES else saved(name)
    weightferry.convert(given, tmp_path / "source")
    models.save_tokenizer(tmp_path / "source", 90)
    return tmp_path / "source"


def test_the_features_alone_give_the_same_config(source):
    expected = models.logits(source, IDS)
    family, architecture = config.read(models.config(source), "config.json")
    written = spelling.without_private_keys(family.table.write(architecture)) | {
        "pad_token_id": None
    }
    (source / "config.json").write_text(json.dumps(written))
    assert models.error(models.logits(source, IDS), expected) < 1e-6


def test_check_gives_the_loss_of_transformers(source):
    verdict = weightferry.check(source, text=" ".join(f"w{n}" for n in IDS), slips=False)
    assert verdict.loss == pytest.approx(models.loss(models.logits(source, IDS), IDS), abs=1e-4)


def test_load_transformers_gives_the_same_logits(source):
    eager = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
    model = weightferry.load_transformers(source, dtype="float32", **eager)
    found = model(models.torch.tensor([IDS])).logits[0].detach().numpy()
    assert models.error(found, models.logits(source, IDS)) < 1e-5


@pytest.mark.parametrize("recipe", ["gemma4_shared", "olmo3_yarn"])
def test_a_merged_adapter_computes_what_peft_does(recipe, saved, tmp_path, out):
    expected = adapters.train(saved(recipe), tmp_path / "lora")
    weightferry.convert(saved(recipe), out, lora=tmp_path / "lora", dtype="float32")
    assert models.error(models.logits(out), expected) < 1e-4


def test_olmo_3_goes_to_megatron_without_its_yarn_and_gets_it_back(tmp_path, out):
    source = models.save(tmp_path / "hf", "olmo3_yarn", rope_theta=500_000.0)  # as released
    with pytest.raises(weightferry.RefusedError, match="YaRN to all layers") as refusal:
        weightferry.convert(source, out, "megatron")
    assert str(refusal.value).count("--accept") == 1
    weightferry.convert(source, out, "megatron", accept="rope_scaling")
    assert [setting.name for setting in weightferry.diff(source, out).settings] == ["rope_scaling"]
    weightferry.convert(out, tmp_path / "back")
    assert weightferry.diff(source, tmp_path / "back").same
