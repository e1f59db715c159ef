"""A Hugging Face checkpoint of no known family passes by name, with its config and side files."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from support import models
from support.command import run

import weightferry
from weightferry import RefusedError, convert, diff

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
KINDS = {
    "bert": (
        "AutoModelForSequenceClassification",
        _LAYERS | {"intermediate_size": 24, "vocab_size": 50, "num_labels": 12},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        _SEQ2SEQ
        | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 8}
        | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
    ),
    "mamba": (
        "AutoModelForCausalLM",
        {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 50},
    ),
    "vit": (
        "AutoModelForImageClassification",
        _LAYERS | {"intermediate_size": 24, "image_size": 8, "patch_size": 4},
    ),
}


def build(kind):
    auto, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, auto).from_config(config)


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    @functools.cache
    def save(kind):
        build(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        (folder / "preprocessor_config.json").write_text('{"size": 8}')
        return folder

    return save


def loaded_by(report):
    """The model that the report's own call gives, with every tensor used and none missing."""
    call = report.how_to_load.removesuffix(")") + ", output_loading_info=True)"
    model, info = eval(call, {"transformers": transformers})
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_resharded_with_its_config_and_side_files(kind, unknown, out):
    source = unknown(kind)
    report = convert(source, out, max_shard_size="4KB", verify=True)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert any("not checked against its config" in note for note in report.notes)
    models.assert_same_weights(out, source)
    ours, theirs = models.contents(out), models.contents(source)
    assert all(ours[name] == theirs[name] for name in theirs if name.endswith(".json"))
    assert type(loaded_by(report)) is type(build(kind))
    assert diff(source, out).same


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_cast_as_torch_casts_it(kind, unknown, out):
    report = convert(unknown(kind), out, dtype="bfloat16", verify=True)
    expected = {name: t.bfloat16() for name, t in models.weights(unknown(kind)).items()}
    torch.testing.assert_close(models.weights(out), expected, rtol=0, atol=0)
    assert loaded_by(report).dtype is torch.bfloat16
    assert not diff(unknown(kind), out).same
    assert diff(unknown(kind), out, rtol=0.004, atol=3e-8).same


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_inspected_opened_and_streamed(kind, unknown):
    source, stored = unknown(kind), models.weights(unknown(kind))
    opened = weightferry.open(source)
    assert (opened.family, opened.architecture) == (None, None)
    assert opened.config == models.config(source)
    assert opened.parameters == sum(tensor.numel() for tensor in stored.values())
    torch.testing.assert_close(dict(opened.stream()), stored, rtol=0, atol=0)
    assert type(weightferry.load_transformers(source)) is type(build(kind))


def test_the_command_inspects_it_with_the_usual_keys(unknown, saved):
    ours, usual = (
        json.loads(run("inspect", p, "--json").stdout) for p in (unknown("t5"), saved("llama"))
    )
    assert ours.keys() == usual.keys()
    assert "not checked against its config" in " ".join(
        run("inspect", unknown("t5")).stdout.split()
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_in_memory_gives_what_save_pretrained_does(kind, tmp_path, out):
    (model := build(kind)).save_pretrained(tmp_path / "saved")
    convert(model, out)
    models.assert_same_weights(out, tmp_path / "saved")
    assert diff(model, tmp_path / "saved").same


def test_diff_names_the_tensor_and_the_setting_that_differ(unknown, out):
    shutil.copytree(unknown("bert"), out)
    name = "bert.encoder.layer.1.output.dense.weight"
    models.edit_weights(out, {name: models.weights(out)[name] * 2, "classifier.bias": None})
    models.edit_config(out, layer_norm_eps=0.5)
    found = diff(unknown("bert"), out)
    assert {weight.name for weight in found.weights} == {name, "classifier.bias"}
    assert [setting.name for setting in found.settings] == ["layer_norm_eps"]
    assert name in run("diff", unknown("bert"), out, status=1).stdout


def test_integers_keep_their_type_in_a_cast(unknown, tmp_path, out):
    source = shutil.copytree(unknown("bert"), tmp_path / "source")
    models.edit_weights(source, {"bert.embeddings.position_ids": torch.arange(512)[None]})
    convert(source, out, dtype="float16")
    assert models.weights(out)["bert.embeddings.position_ids"].dtype is torch.int64


@pytest.mark.parametrize("to", ["megatron", "nemo", "cerebras"])
def test_another_dialect_is_refused_with_what_does_work(to, unknown, out):
    with pytest.raises(RefusedError, match=r"needs a family.*'?mamba'?.*cast, resharded"):
        convert(unknown("mamba"), out, to)
    assert not out.exists()


def test_code_of_its_own_travels_and_is_never_run(unknown, tmp_path, out):
    source = shutil.copytree(unknown("mamba"), tmp_path / "source")
    (source / "modeling_new.py").write_text("raise SystemExit")
    models.edit_config(source, model_type="next_month", auto_map={"AutoModel": "modeling_new.New"})
    report = convert(source, out, dtype="float16")
    assert (out / "modeling_new.py").read_text() == "raise SystemExit"
    assert "trust_remote_code=True" in report.how_to_load
    with pytest.raises(RefusedError, match="code of its own"):
        weightferry.load_transformers(source)
