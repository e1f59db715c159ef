import json
import re
import shutil

import pytest
import torch
from support import command, models, samples, slipping

import weightferry
from weightferry import RefusedError, UsageError, convert, diff
from weightferry.formats import ENTRIES
from weightferry.proof import passes, slips

UP = "model.layers.2.mlp.up_proj.weight"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_value(folder, name, at, value):
    tensor = models.weights(folder)[name].clone()
    tensor[at] = value
    models.edit_weights(folder, {name: tensor})
    return folder


@pytest.mark.parametrize("ecosystem", ["megatron", "nemo"])
def test_what_a_framework_wrote_is_the_same_as_its_twin(ecosystem):
    for name, sample in samples.folders(ecosystem).items():
        assert diff(sample / "checkpoint", sample / "expected_hf").same, name


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_no_format_hides_one_changed_bit(saved, llama, out, entry):
    layout = {"tp": 2, "pp": 2} if hasattr(entry.load(), "tp") else {}
    convert(llama, out, entry.name, accept=models.accept_for(entry.name), **layout)
    assert diff(llama, out).same
    assert diff(out, llama).same
    bits = models.weights(llama)[UP].view(torch.int16)[87, 3] ^ 1
    with_value(llama, UP, (87, 3), bits.view(torch.bfloat16))
    (weight,) = diff(llama, out).weights
    assert (weight.name, weight.at, weight.differing) == ("layers.2.up.weight", (87, 3), 1)


def test_the_errors_are_those_that_torch_finds_however_the_tensors_are_cut(
    saved, llama, monkeypatch
):
    monkeypatch.setattr(passes, "PIECE", 1000)
    before = models.weights(llama)[UP].float()
    after = before + torch.randn(before.shape, generator=torch.Generator().manual_seed(1)) / 100
    models.edit_weights(llama, {UP: after})
    found = diff(saved("llama"), llama, atol=0.005, rtol=0.01)
    errors = (after - before).abs()
    (weight,) = found.weights
    assert weight.largest_error == errors.max() == errors[weight.at]
    assert weight.differing == (~torch.isclose(after, before, atol=0.005, rtol=0.01)).sum()
    assert not found.slips


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_no_tolerance_excuses_a_nan_or_an_infinity(saved, llama, value):
    with_value(llama, UP, (1, 2), value)
    for pair in ((saved("llama"), llama), (llama, saved("llama"))):
        (weight,) = diff(*pair, atol=1e9, rtol=1e9).weights
        assert (weight.largest_error, weight.at, weight.differing) == (None, (1, 2), 1)
    convert(llama, wide := llama.with_name("wide"), dtype="float32")
    assert diff(llama, wide).same


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_suggested_tolerance_allows_for_a_cast(tmp_path, out, dtype):
    source = models.save(tmp_path / "source", dtype=torch.float32)
    convert(source, out, "megatron", dtype=dtype)
    found = diff(source, out)
    assert not found.same
    words = next(note for note in found.notes if "--rtol" in note).split()
    flags = {word[2:]: float(words[i + 1]) for i, word in enumerate(words) if word[:2] == "--"}
    found = diff(source, out, **flags)
    assert found.same
    assert found.largest_tolerated_error > 0


@pytest.mark.parametrize(
    ("recipe", "key", "value", "setting"),
    [
        ("llama", "rms_norm_eps", 1e-5, "norm_eps"),
        ("llama", "hidden_act", "gelu", "hidden_act"),
        ("mistral", "sliding_window", 6, "sliding_window"),
        ("qwen3_moe", "norm_topk_prob", False, "norm_topk_prob"),
    ],
)
def test_a_setting_that_changes_the_function_is_a_difference(
    saved, copy_of, recipe, key, value, setting
):
    models.edit_config(edited := copy_of(recipe), **{key: value})
    found = diff(saved(recipe), edited)
    assert not found.same
    assert [(s.name, s.b) for s in found.settings] == [(setting, value)]
    assert diff(saved(recipe), edited, set={key: value}).same


def test_a_window_that_was_lost_together_with_the_length_is_a_difference(saved, copy_of):
    window = models.config(saved("mistral"))["sliding_window"]
    models.edit_config(short := copy_of("mistral"), max_position_embeddings=window)
    assert diff(saved("mistral"), short).same
    models.edit_config(short, sliding_window=None)
    assert models.error(models.logits(short), models.logits(saved("mistral"))) > 0.01
    for pair in ((saved("mistral"), short), (short, saved("mistral"))):
        assert [setting.name for setting in diff(*pair).settings] == ["sliding_window"]


def test_weights_that_one_side_lacks_are_named(saved):
    found = diff(saved("llama"), saved("qwen3"))
    assert {(w.role, w.problem) for w in found.weights if w.problem} == {
        ("q_norm", "only in B"),
        ("k_norm", "only in B"),
    }


def test_a_copied_head_and_zero_biases_are_the_same_function(saved, copy_of):
    tied, other = saved("llama_tied"), copy_of("llama_tied")
    weights = models.weights(tied)
    biases = {n.replace("weight", "bias"): 0 * t[:, 0] for n, t in weights.items() if "attn" in n}
    models.edit_weights(other, biases | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    models.edit_config(other, tie_word_embeddings=False, attention_bias=True)
    assert diff(tied, other).same
    assert diff(other, tied).same
    with_value(other, "lm_head.weight", (5, 5), 3.0)
    with_value(other, "model.layers.1.self_attn.k_proj.bias", 0, 3.0)
    assert [weight.role for weight in diff(tied, other).weights] == ["k.bias", "head"]


def test_a_head_that_contradicts_its_config_is_refused_on_either_side(saved, llama):
    models.edit_config(llama, tie_word_embeddings=True)
    for pair in ((saved("llama_tied"), llama), (llama, saved("llama_tied"))):
        with pytest.raises(RefusedError, match=r"lm_head\.weight differs"):
            diff(*pair)


@pytest.mark.parametrize(
    ("tokens", "filling", "same"),
    [(101, 1, True), (104, 0, False), (None, 0, True), (None, 1, False)],
)
def test_only_rows_that_no_token_uses_are_padding(llama, out, tokens, filling, same):
    for file in [] if tokens else llama.glob("token*"):
        file.unlink()
    shutil.copytree(llama, out)
    tables = {n: t for n, t in models.weights(out).items() if len(t) == 101}
    models.edit_weights(out, {n: torch.cat([t, filling * t[:27]]) for n, t in tables.items()})
    models.edit_config(out, vocab_size=128)
    if tokens:
        models.save_tokenizer(out, tokens)
    assert diff(llama, out).same is diff(out, llama).same is same


@pytest.mark.parametrize(("tokens", "same"), [(90, True), (95, False)])
def test_padding_that_was_cut_and_added_again_is_no_difference(llama, out, tokens, same):
    shutil.copytree(models.save_tokenizer(llama, tokens), out)
    tables = {n: t for n, t in models.weights(out).items() if len(t) == 101}
    models.edit_weights(out, {n: torch.cat([t[:90], 0 * t[:38]]) for n, t in tables.items()})
    models.edit_config(out, vocab_size=128)
    assert diff(llama, out).same is diff(out, llama).same is same


def test_a_folder_that_lost_its_stop_tokens_is_different(saved, llama):
    models.edit_config(llama, "eos_token_id")
    (llama / "generation_config.json").unlink()
    assert (
        "The stop tokens (eos_token_id): 2, 5 in A, 2 in B."
        in diff(saved("llama"), llama).tokenizer
    )


TOKEN_EDITS = {
    "stop tokens": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=2),
    "eos_token_id.: 2, 5 in A, 2, 5, 7": lambda folder: models.edit_config(folder, eos_token_id=7),
    "start token": lambda folder: edit_json(folder / "generation_config.json", bos_token_id=3),
    "chat templates": lambda folder: (folder / "chat_template.jinja").write_text("other"),
    "other ids to 'w100'": lambda folder: models.save_tokenizer(folder, 100),
    "differs in normalizer": lambda f: edit_json(f / "tokenizer.json", normalizer={"type": "NFKC"}),
    "differs in post_processor": lambda f: models.save_tokenizer(f, add_bos_token=True),
    "tokenizer's eos": lambda f: edit_json(f / "tokenizer_config.json", eos_token="<pad>"),
    "split_special": lambda f: edit_json(f / "tokenizer_config.json", split_special_tokens=True),
    "added_tokens.lstrip": lambda f: (f / "tokenizer.json").write_text(
        (f / "tokenizer.json").read_text().replace('"lstrip": false', '"lstrip": true', 1)
    ),
}


@pytest.mark.parametrize("complaint", TOKEN_EDITS)
def test_another_tokenizer_or_stop_token_is_a_difference(saved, llama, complaint):
    TOKEN_EDITS[complaint](llama)
    found = diff(saved("llama"), llama)
    assert not found.same
    (line,) = found.tokenizer
    assert re.search(complaint, line)


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_damaged_side_file_is_named_with_its_side(saved, llama, name):
    (llama / name).write_text("{")
    with pytest.raises(weightferry.DamagedError, match=f"{name} of B: "):
        diff(saved("llama"), llama)


@pytest.mark.parametrize(("lines", "same"), [("a b\r\nab c\r\n", True), ("a b\n", False)])
def test_merges_are_compared_whichever_file_holds_them(llama, out, lines, same):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}}
    merges = [["a", "b"], ["ab", "c"]]
    edit_json(llama / "tokenizer.json", model=model | {"merges": merges}, added_tokens=[])
    shutil.copytree(llama, out, ignore=shutil.ignore_patterns("tokenizer.json"))
    (out / "vocab.json").write_text(json.dumps(model["vocab"]))
    (out / "merges.txt").write_bytes(f"#version: 0.2\n{lines}".encode())
    assert diff(llama, out).tokenizer == ([] if same else ["The tokenizers have other merges."])


def test_how_a_tokenizer_is_saved_is_no_difference(saved, llama):
    template = llama / "chat_template.jinja"
    edit_json(llama / "tokenizer_config.json", chat_template=template.read_text())
    template.unlink()
    edit_json(llama / "tokenizer.json", post_processor={"type": "ByteLevel"})
    edit_json(llama / "generation_config.json", eos_token_id=[5, 2.0], temperature=0.5)
    for file in llama.glob("*.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n"
        )
    found = diff(saved("llama"), llama)
    assert found.same
    assert "temperature" in found.notes[-1]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Every slip can befall it: eleven layers, eleven experts, four groups of heads."""
    sizes = {"num_hidden_layers": 11, "num_key_value_heads": 4, "num_experts": 11}
    return models.save(tmp_path_factory.mktemp("deep"), "qwen3_moe", dtype=torch.float32, **sizes)


def test_every_kind_of_slip_is_tested():
    assert {slips.Slip.parse(n).name for n in slipping.SLIPS if "order" not in n} | {
        name for name in slipping.SLIPS if "order" in name
    } == set(slips.KINDS)


@pytest.mark.parametrize("slip", slipping.SLIPS)
def test_a_slip_is_named_and_its_undoing_gives_the_original(deep, tmp_path, slip):
    spoilt = slipping.commit(shutil.copytree(deep, tmp_path / "spoilt"), slip)
    comparison = diff(deep, spoilt)
    (found,) = comparison.slips
    assert found.undo.startswith(slip)
    assert found.weights == len(comparison.weights)
    assert diff(spoilt, deep, undo=found.undo, atol=2e-7 * slip.startswith("norms")).same


def test_slips_are_told_apart_through_a_conversion_and_a_cast(saved, copy_of, tmp_path, out):
    spoilt = slipping.commit(copy_of("llama_biases"), "rope-interleaved")
    slipping.commit(spoilt, "gate-up-swapped", only="layers.3.")
    convert(spoilt, tmp_path / "ranks", "megatron-torch", tp=2, dtype="float16")
    undo = [slip.undo for slip in diff(saved("llama_biases"), tmp_path / "ranks").slips]
    assert undo == ["rope-interleaved", "gate-up-swapped@3"]
    convert(spoilt, out, undo=undo)
    models.assert_same_weights(out, saved("llama_biases"))


def test_no_undoing_is_offered_that_would_spoil_sound_weights(saved, copy_of):
    spoilt = slipping.commit(copy_of("qwen3_moe"), "gate-up-swapped", only=".experts.7.")
    (found,) = diff(saved("qwen3_moe"), spoilt).slips
    assert (found.name, found.weights, found.undo) == ("gate-up-swapped", 8, None)


@pytest.mark.parametrize(
    ("undo", "complaint"),
    [
        ("gate-up-swaped", "Did you mean gate-up-swapped"),
        ("gate-up-per-rank", "like gate-up-per-rank:4"),
        ("gate-up-per-rank:0", "fits no weight"),
        ("rank-order:0,0", "wrong numbers"),
        ("layer-order:1,0", "all 4 layers"),
        ("transposed@q_proj", "no role or layer q_proj"),
        ("transposed@4", "no role or layer 4"),
        ("experts-sorted-as-text", "fits no weight"),
    ],
)
def test_an_undoing_that_does_not_fit_is_refused(saved, out, undo, complaint):
    with pytest.raises(UsageError, match=complaint):
        convert(saved("llama"), out, undo=undo)


def test_open_checkpoints_can_be_compared_each_with_its_own_options(saved, llama):
    mended = weightferry.open(slipping.commit(llama, "k-v-swapped"), undo="K_V_Swapped")
    assert diff(saved("llama"), mended).same
    with pytest.raises(UsageError, match="already open"):
        diff(mended, llama, undo="k-v-swapped")


def test_the_command_maps_the_differences_and_exits_by_the_verdict(saved, llama):
    assert "The same model" in command.run("diff", saved("llama"), llama).stdout
    with_value(slipping.commit(llama, "gate-up-swapped", only="layers.3."), UP, 0, float("nan"))
    lines = command.run("diff", saved("llama"), llama, status=1).stdout.splitlines()
    rows = [line.split() for line in lines]
    top = rows.index(["layer", "up", "gate"])
    assert rows[top + 1 : top + 3] == [["0-1", ".", "."], ["2", "nan/inf", "."]]
    assert any(line.endswith("--undo gate-up-swapped@3") for line in lines)
    found = json.loads(command.run("diff", saved("llama"), llama, "--json", status=1).stdout)
    assert (found["same"], len(found["weights"])) == (False, 3)
    command.run("diff", saved("llama"), llama, "--atol", "nan", status=2)


@pytest.mark.parametrize(
    ("recipe", "target", "setting"),
    [("llama_yarn", "nemo", "rope_scaling"), ("mistral", "megatron-legacy", "sliding_window")],
)
def test_a_setting_that_only_weightferry_json_keeps_is_a_difference(
    saved, tmp_path, out, recipe, target, setting
):
    convert(saved(recipe), out, target, accept=models.accept_for(target, setting))
    for pair in ((saved(recipe), out), (out, saved(recipe))):
        found = diff(*pair)
        assert ([s.name for s in found.settings], found.weights) == ([setting], [])
        assert f"--accept {setting}" in found.notes[0]
        assert diff(*pair, accept=[setting]).same
    convert(out, tmp_path / "back")
    assert diff(saved(recipe), tmp_path / "back").same


def test_a_setting_that_was_accepted_unread_is_named(saved, llama):
    models.edit_config(llama, rope_parameters={"rope_type": "dynamic", "rope_theta": 5000.0})
    found = diff(saved("llama"), llama, accept="hidden_act, rope_scaling")
    (note,) = found.notes
    assert note.startswith("Accepted rope_scaling in B")


def test_the_documented_tolerance_allows_for_quantising(saved, out):
    convert(saved("qwen3_moe"), out, dtype="fp8")
    assert "--rtol 0.07 --atol 1e-4" in diff(saved("qwen3_moe"), out).notes[-1]
    assert diff(saved("qwen3_moe"), out, rtol=0.07, atol=1e-4).same
