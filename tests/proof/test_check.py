"""`check` is judged by transformers' forward pass over the whole model."""

import json
import random
import shutil

import pytest
import torch
from support import command, models, slipping

from weightferry import RefusedError, UsageError, check, convert
from weightferry.proof import layer_cache, layerwise, linear, trials

IDS = [number for number in models.IDS if number > 3] * 2
TEXT = " ".join(f"w{number}" for number in IDS)


def loss_by_transformers(folder):
    logits = torch.from_numpy(models.logits(folder, IDS))
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(IDS[1:])).item()


@pytest.mark.parametrize(
    "recipe",
    [
        *("llama_tied", "llama_biases", "llama_yarn", "qwen2_windows", "mixtral", "qwen2_moe"),
        *("qwen3_moe_mixed", "deepseek_v3", "glm4_moe", "scout", "maverick_text", "gemma2", "gpt2"),
    ],
)
def test_the_loss_is_that_of_transformers(saved, recipe):
    verdict = check(saved(recipe), text=TEXT, slips=False)
    assert verdict.tokens == len(IDS)
    assert verdict.loss == pytest.approx(loss_by_transformers(saved(recipe)), abs=1e-5)


def test_blocks_and_a_layer_too_large_to_hold_change_nothing(saved, out, monkeypatch):
    monkeypatch.setattr(linear, "_rows_at_once", lambda columns: 11)
    monkeypatch.setattr(layer_cache, "MOST_HELD", 10_000)
    monkeypatch.setattr(layerwise, "_TOKENS_AT_ONCE", 7)
    convert(saved("mixtral"), out, "megatron-torch", tp=2, ep=2)
    loss = check(out, text=TEXT, slips=False).loss
    assert loss == pytest.approx(loss_by_transformers(saved("mixtral")), abs=1e-5)


@pytest.mark.parametrize("recipe", ["llama", "gpt2"])
@pytest.mark.parametrize("onednn", [linear._HAS_ONEDNN, False])
def test_each_way_to_multiply_gives_the_same_loss(saved, recipe, onednn, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_ONEDNN", onednn)
    monkeypatch.setattr(linear, "_rows_at_once", lambda columns: 11)
    loss = check(saved(recipe), text=TEXT, slips=False).loss
    assert loss == pytest.approx(loss_by_transformers(saved(recipe)), abs=1e-5)


def test_a_trial_has_the_loss_of_the_model_with_that_slip_undone(saved, tmp_path):
    for number, trial in enumerate(check(saved("qwen3_moe"), text=TEXT).trials[::3]):
        convert(saved("qwen3_moe"), undone := tmp_path / str(number), undo=trial.undo)
        assert trial.loss == pytest.approx(loss_by_transformers(undone), abs=1e-5), trial.undo


def echoes(count, seed):
    """Each word is the one three places back, or now and then a new one: it takes RoPE to tell."""
    chance, ids = random.Random(seed), []
    for place in range(count):
        ids.append(ids[-3] if place >= 3 and chance.random() < 0.8 else chance.randrange(4, 20))
    return ids


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 4, "hidden_size": 64, "head_dim": 8}
    model = models.build("llama", torch.float32, mlp_bias=True, **sizes).train()
    # The task needs neither the MLP nor the norms, so start where a slip in them shows.
    layer = model.model.layers[0]
    layer.mlp.gate_proj.bias.data -= 4
    layer.mlp.down_proj.weight.data *= 5
    model.model.norm.weight.data *= 0.4
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(80):
        batch = torch.tensor([echoes(128, 4 * step + row) for row in range(4)])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    return models.save_tokenizer(folder)


ECHOES = " ".join(f"w{number}" for number in echoes(128, seed=-1000))


def test_a_working_model_passes(trained):
    verdict = check(trained, text=ECHOES)
    assert verdict.ok
    assert len(verdict.trials) > 15


@pytest.mark.parametrize(
    "slip", [slip for slip in slipping.SLIPS if "order" not in slip and "sorted" not in slip]
)
def test_a_slip_is_named_by_the_loss_alone(trained, out, slip):
    verdict = check(slipping.commit(shutil.copytree(trained, out), slip), text=ECHOES)
    assert (verdict.ok, verdict.slip) == (False, slip)


@pytest.mark.parametrize(
    "slip", [None, *(s for s in slipping.SLIPS if "order" not in s and "sorted" not in s)]
)
def test_screening_the_slips_as_in_a_large_model_keeps_the_verdict(trained, out, slip, monkeypatch):
    convert(trained, out, dtype="bfloat16")
    if slip:
        slipping.commit(out, slip)
    in_full = check(out, text=ECHOES)
    monkeypatch.setattr(trials, "LARGE", 0)
    verdict = check(out, text=ECHOES)
    assert (verdict.ok, verdict.slip, verdict.loss) == (not slip, slip, in_full.loss)
    assert all(trial in in_full.trials for trial in verdict.trials)
    assert len(verdict.ruled_out) == len(in_full.trials) - len(verdict.trials) > 10


def test_a_low_loss_on_one_repeated_token_proves_nothing(trained):
    verdict = check(trained, text="w7 " * 64)
    assert verdict.loss < verdict.chance_loss / 2
    assert (verdict.ok, verdict.slip) == (False, None)
    assert "may be luck" in verdict.problem


def test_no_slip_is_blamed_for_luck_with_an_unknown_word(saved):
    verdicts = [check(saved("llama"), text=f"w{number} " * 32) for number in range(4, 12)]
    assert any(v.trials[0].loss < min(0.8 * v.chance_loss, v.loss - 0.5) for v in verdicts)
    assert {(verdict.ok, verdict.slip) for verdict in verdicts} == {(False, None)}


def test_random_weights_fail_and_no_slip_is_blamed(saved):
    verdict = check(saved("llama"))
    assert (verdict.ok, verdict.slip) == (False, None)
    assert "guessing" in verdict.problem
    assert "first 256 tokens" in verdict.notes[-1]


def test_a_nan_fails(trained, out):
    name = "model.layers.0.mlp.up_proj.weight"
    models.edit_weights(shutil.copytree(trained, out), {name: models.weights(out)[name] / 0 * 0})
    verdict = check(out, text=ECHOES)
    assert (verdict.ok, verdict.loss, verdict.slip) == (False, None, None)


def test_what_gives_no_loss_is_refused(llama):
    with pytest.raises(UsageError, match="has 2 tokens"):
        check(llama, text="w4 w5")
    with pytest.raises(RefusedError, match="the id 150"):
        check(models.save_tokenizer(llama, 200), text="w150 " * 20)
    (llama / "tokenizer.json").write_text("{}")
    with pytest.raises(RefusedError, match="cannot load the tokenizer"):
        check(llama)
    for file in [*llama.glob("token*"), *llama.glob("chat*")]:
        file.unlink()
    with pytest.raises(UsageError, match="has no tokenizer"):
        check(llama)


def test_the_command_names_the_slip_that_convert_then_undoes(trained, tmp_path, out):
    spoilt = slipping.commit(shutil.copytree(trained, tmp_path / "spoilt"), "rope-interleaved")
    convert(spoilt, fork := tmp_path / "fork", "megatron")
    (text := tmp_path / "text").write_text(ECHOES + "\n", "utf-8-sig", newline="\r\n")
    verdict = json.loads(command.run("check", fork, "--text", text, "--json", status=1).stdout)
    assert verdict["tokens"] == 128
    command.run("convert", fork, out, "--undo", verdict["slip"])
    models.assert_same_weights(out, trained)


def test_the_loss_shows_what_an_accepted_setting_has_cost(saved, out):
    def loss(source, **options):
        return check(source, text=TEXT, slips=False, **options).loss

    convert(saved("llama_yarn"), out, "nemo", accept=["rope_scaling"])
    assert loss(out) == loss(saved("llama")) != loss(saved("llama_yarn"))  # they share weights
    (note,) = check(out, text=TEXT, slips=False).notes
    assert "--accept rope_scaling" in note
    assert loss(out, accept=["rope_scaling"]) == loss(saved("llama_yarn"))
