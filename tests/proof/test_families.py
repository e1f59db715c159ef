"""`check`, `load_transformers` and `--lora` agree with transformers on a sample of each family."""

import warnings

import peft
import pytest
import torch
from support import family_samples, models

import weightferry

SAMPLES = family_samples.of_the_current_bridge()
_ONE_OF_EACH_FAMILY = {folder.name for folder in family_samples.by_model_type().values()}
# The tokenizers would find a special token such as "t1" inside the word for a lower id.
IDS = [30 + number * 7 % 19 for number in range(40)]


@pytest.mark.parametrize("name", SAMPLES)
def test_check_and_load_transformers_run_the_checkpoint_of_bridge(name):
    checkpoint, expected = (
        SAMPLES[name] / "checkpoint",
        models.logits(SAMPLES[name] / "expected_hf", IDS),
    )
    text = " ".join(f"t{number}" for number in IDS)
    tokenizer = SAMPLES[name] / "expected_hf"  # Bridge rebuilt some of these tiny ones into nothing
    verdict = weightferry.check(
        checkpoint, text=text, tokenizer=tokenizer, slips=name in _ONE_OF_EACH_FAMILY
    )
    assert verdict.loss == pytest.approx(models.loss(expected, IDS), rel=1e-5)

    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = weightferry.load_transformers(checkpoint, dtype=torch.float32, **eager)
    with torch.no_grad():
        assert models.error(model(torch.tensor([IDS])).logits[0], expected) < 1e-5


@pytest.mark.parametrize("kind", family_samples.by_model_type())
def test_a_peft_adapter_is_merged_into_the_checkpoint_of_bridge(kind, tmp_path, out):
    sample = family_samples.by_model_type()[kind]
    base = models.load(sample / "expected_hf")
    # Every plain matrix, those of a tower too. peft refuses two of Mamba's.
    refused = ("lm_head", "mixer.out_proj")
    linear = [
        n for n, m in base.named_modules() if type(m) is torch.nn.Linear and not n.endswith(refused)
    ]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        settings = peft.LoraConfig(r=2, target_modules=linear, init_lora_weights=False)
        adapted = peft.get_peft_model(base, settings).eval()
        adapted.save_pretrained(tmp_path / "adapter")
        expected = adapted.merge_and_unload().state_dict()
    weightferry.convert(sample / "checkpoint", out, lora=tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(models.load(out).state_dict(), expected, atol=1e-5, rtol=1e-5)
