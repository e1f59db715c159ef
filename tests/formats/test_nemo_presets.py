"""NeMo's presets of our families are read, and a class that computes otherwise stops the run."""

import re
import tarfile

import pytest
import torch
import yaml
from support import models, samples

import weightferry
from weightferry import RefusedError, UsageError
from weightferry.dialects.nemo import classes

OF_OUR_FAMILIES = re.compile(
    r".*\.gpt\.model\.(base|deepseek|gemma2?|llama|llama_nemotron|mi[sx]tral|phi3mini|qwen[23])\.\w+"
)
# Their layers differ from each other in size, as in no model of transformers.
HETEROGENEOUS = ("Llama31NemotronUltra253BConfig", "Llama33NemotronSuper49BConfig")


def test_every_preset_of_our_families_is_known_and_no_other(nemo):
    paths = nemo("config_classes")
    assert len(paths) > 90
    wanted = [p for p in paths if OF_OUR_FAMILIES.fullmatch(p) and not p.endswith(HETEROGENEOUS)]
    assert [path for path in paths if classes.named(path)] == wanted


@pytest.mark.parametrize(
    ("recipe", "changes", "model", "config"),
    [
        ("llama_3", {}, "LlamaNemotronModel", "Llama31NemotronNano8BConfig"),
        # NeMo's importers of these two take no head size, and Phi-3's no groups.
        (
            "phi3",
            {"partial_rotary_factor": 1.0, "num_key_value_heads": 8, "head_dim": 6},
            "Phi3Model",
            "Phi3ConfigMini",
        ),
        ("gemma2", {"head_dim": 256}, "Gemma2Model", "Gemma2Config2B"),
    ],
)
def test_what_nemo_imported_comes_back(recipe, changes, model, config, tmp_path, out, nemo):
    source, imported = tmp_path / "source", tmp_path / "imported"
    # This gives it a config that NeMo's transformers 4 reads.
    weightferry.convert(models.save(tmp_path / "saved", recipe, **changes), source)
    nemo("from_hf", source=source, destination=imported, model=model, config=config)
    weightferry.convert(imported, out)
    assert models.config(out)["model_type"] == models.config(source)["model_type"]
    models.assert_same_weights(out, source)
    assert models.error(models.logits(out), models.logits(source)) < 1e-6
    assert weightferry.diff(imported, source, base=source).settings == []


def edit(checkpoint, change):
    file = checkpoint / "context/model.yaml"
    document = yaml.safe_load(file.read_text())
    change(document)
    file.write_text(yaml.safe_dump(document))


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ("llama", lambda d: d.update(_target_="mine.ScaledModel")),
        ("llama", lambda d: d["config"].update(_target_="mine.LlamaConfig")),
        ("gemma", lambda d: d.update(_target_="nemo.collections.llm.gpt.model.base.GPTModel")),
    ],
    ids=["a model class of the user's", "a config class of the user's", "Gemma without its scale"],
)
def test_a_class_with_other_code_stops(recipe, change, saved, tmp_path, out):
    weightferry.convert(saved(recipe), source := tmp_path / "nemo", "nemo")
    edit(source, change)
    with pytest.raises(RefusedError, match="--accept _target_"):
        weightferry.convert(source, out)
    weightferry.convert(source, out, accept=["_target_"])
    models.assert_same_weights(out, saved(recipe))


def test_a_trained_scout_has_a_flag_for_each_reading_of_its_scaling(saved, tmp_path):
    weightferry.convert(saved("scout"), run := tmp_path / "run", "nemo", accept=["rope_scaling"])
    torch.save({"global_step": 500}, run / "weights/common.pt")
    with pytest.raises(RefusedError, match=r"--set rope_scaling=null.*--accept rope_scaling"):
        weightferry.open(run)
    assert weightferry.open(run, set={"rope_scaling": None}).architecture.rope_scaling is None
    original = weightferry.open(saved("scout")).architecture.rope_scaling
    assert weightferry.open(run, accept=["rope_scaling"]).architecture.rope_scaling == original


def test_a_llama_4_that_trained_beyond_one_chunk_stops(saved, tmp_path):
    weightferry.convert(saved("maverick_text"), run := tmp_path / "run", "nemo")
    torch.save({"global_step": 500}, run / "weights/common.pt")
    weightferry.open(run)
    edit(run, lambda document: document["config"].update(seq_length=16384))
    with pytest.raises(RefusedError, match=r"embeddings=8192.*--accept attention_chunk_size"):
        weightferry.open(run)
    short = weightferry.open(run, set={"max_position_embeddings": 8192})
    assert short.architecture.max_position_embeddings == 8192
    assert weightferry.open(run, accept=["attention_chunk_size"]).architecture.attention_chunk_size


@pytest.mark.parametrize("default", [{"layernorm_epsilon": 1e-6}, {"bias_activation_fusion": True}])
def test_a_tower_that_trained_with_nemos_defaults_stops(default, saved, out):
    weightferry.convert(saved("maverick"), out, "nemo")
    edit(out, lambda document: document["config"]["vision_transformer_config"].update(default))
    assert weightferry.open(out).architecture.vision
    torch.save({"global_step": 500}, out / "weights/common.pt")
    with pytest.raises(RefusedError, match=r"--text-only.*--accept vision_transformer_config"):
        weightferry.open(out)
    assert not weightferry.open(out, text_only=True).architecture.vision
    assert weightferry.open(out, accept=["vision_transformer_config"]).architecture.vision


def test_a_gemma_2_that_nemo_trained_is_exported_as_nemo_computes_it(tmp_path, out, nemo):
    saved = models.save(tmp_path / "saved", "gemma2", head_dim=256, sliding_window=4096)
    weightferry.convert(saved, source := tmp_path / "source")
    last = {n: w for n, w in models.weights(source).items() if "down_proj" in n}
    models.edit_weights(source, {name: weight / 64 for name, weight in last.items()})
    classes = {"model": "Gemma2Model", "config": "Gemma2Config2B"}
    nemo("from_hf", source=source, destination=(run := tmp_path / "run"), **classes)
    in_nemo = nemo("run", folder=run, ids=models.IDS)["logits"]
    torch.save({"global_step": 500}, run / "weights/common.pt")
    with pytest.raises(RefusedError, match="--set post_norm_eps=1e-05"):
        weightferry.convert(run, out)
    as_trained = {"post_norm_eps": 1e-5, "max_position_embeddings": 4096}
    weightferry.convert(run, out, set=as_trained, dtype="float32")
    assert models.error(in_nemo, models.logits(out)) < 1e-4
    assert models.error(in_nemo, models.logits(source)) > 0.01


def test_a_vision_epsilon_of_the_users_stops(saved, out):
    weightferry.convert(saved("maverick"), out, "nemo")
    edit(out, lambda d: d["config"]["vision_transformer_config"].update(layernorm_epsilon=0.01))
    with pytest.raises(RefusedError, match=r"layernorm_epsilon = 0\.01"):
        weightferry.open(out)


def test_a_run_of_the_plain_class_can_be_cut_to_its_true_vocabulary(saved, tmp_path, out):
    weightferry.convert(saved("gpt2"), run := tmp_path / "run", "nemo")
    (run / "weightferry.json").unlink()
    assert weightferry.open(run).architecture.vocab_size % 256 == 0
    weightferry.convert(run, out, vocab_size=models.SIZES["vocab_size"])
    models.assert_same_weights(out, saved("gpt2"))


@pytest.mark.parametrize("top", ["model", "./results/checkpoints/model"])
@pytest.mark.parametrize("release", [1, 2])
def test_an_archive_with_a_top_folder(top, release, saved, tmp_path, out):
    folder, expected = tmp_path / "folder", saved("llama")
    if release == 1:
        sample = samples.folders("nemo")["nemo1_llama_single_ckpt"]
        expected = sample / "expected_hf"
        with tarfile.open(sample / "checkpoint/model.nemo") as archive:
            archive.extractall(folder, filter="data")
    else:
        weightferry.convert(expected, folder, "nemo")
    with tarfile.open(tmp_path / "model.nemo", "w") as archive:
        archive.addfile(tarfile.TarInfo("._model"))
        archive.add(folder, top)
    weightferry.convert(tmp_path / "model.nemo", out)
    models.assert_same_weights(out, expected)
    assert any(out.glob("tokenizer.*"))


def test_an_archive_of_several_folders_names_them(tmp_path, out):
    with tarfile.open(tmp_path / "model.nemo", "w") as archive:
        for name in ("first", "second"):
            archive.addfile(tarfile.TarInfo(f"{name}/model_config.yaml"))
    with pytest.raises(UsageError, match="first, second"):
        weightferry.convert(tmp_path / "model.nemo", out)
