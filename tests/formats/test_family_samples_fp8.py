"""transformers loads the `--dtype fp8` of every family, with and without FP8 layers."""

import pytest
import torch
import transformers
from support import family_samples, models

import weightferry

SAMPLES = family_samples.by_model_type()


@pytest.mark.parametrize("name", [*SAMPLES, "phi3", "scout"])
def test_transformers_loads_dtype_fp8(name, saved, tmp_path, out, monkeypatch):
    source = SAMPLES[name] / "expected_hf" if name in SAMPLES else saved(name)
    weightferry.convert(source, out, dtype="fp8", verify=True)
    assert any(tensor.dtype is torch.float8_e4m3fn for tensor in models.weights(out).values())
    assert weightferry.diff(source, out, rtol=0.07, atol=1e-4).same

    # Without a GPU, transformers dequantises as it loads.
    weightferry.convert(out, tmp_path / "wide", dtype="float32")
    ours, theirs = models.load(tmp_path / "wide"), models.load(out).state_dict()
    for key, tensor in ours.state_dict().items():
        assert torch.equal(theirs[key], tensor), key

    # With one, it builds FP8 layers. They cannot run here, but they can be loaded.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    _, info = type(ours).from_pretrained(out, output_loading_info=True)
    assert not [*info["missing_keys"], *info["mismatched_keys"]]
    unused = set(info["unexpected_keys"])  # transformers builds no prediction layer
    assert {key.removesuffix("_scale_inv") for key in unused} <= unused
