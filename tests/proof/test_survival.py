"""What is not a weight must also come through every format."""

import json

import pytest
import torch
from support import models

from weightferry import convert
from weightferry.formats import ENTRIES

UNKNOWN = {"house_style": {"levels": [1, 2.5, None], "名前": "é: #\n"}, "_origin": "1e-5"}
GENERATION = {"eos_token_id": [2, 5, 100], "temperature": 0.6, "do_sample": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    # 97 words, 2 added tokens, and rows to spare after those.
    models.save(
        folder,
        rope_theta=10000.0,
        rms_norm_eps=3.7e-7,
        max_position_embeddings=777,
        eos_token_id=[2, 5, 98],
    )
    models.save_tokenizer(folder, 97, extra_special_tokens=["<tool>", "<end>"])
    (folder / "chat_template.jinja").write_bytes("{{ '«' }}\r\n{{ messages }} \n".encode())
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    models.edit_config(folder, **UNKNOWN)
    return folder


def assert_survived(original, back):
    models.assert_same_weights(back, original)
    assert models.settings(back) == models.settings(original)
    assert UNKNOWN.items() <= models.config(back).items()
    before, after = (models.contents(folder) for folder in (original, back))
    for files in (before, after):
        del files["config.json"], files["model.safetensors"]
    assert after == before


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_there_and_back(original, tmp_path, out, entry):
    convert(original, tmp_path / "there", entry.name)
    convert(tmp_path / "there", out)
    assert_survived(original, out)


def test_through_every_format_in_turn(original, tmp_path):
    place = original
    for number, name in enumerate([*(entry.name for entry in ENTRIES), "hf"]):
        convert(place, place := tmp_path / str(number), name)
    assert_survived(original, place)


def test_the_training_length_does_not_replace_the_longest(original, tmp_path, out):
    convert(original, tmp_path / "run", "megatron-torch")
    (tmp_path / "run/release/weightferry.json").unlink()  # as training does
    file = next((tmp_path / "run").rglob("*.pt"))
    content = torch.load(file, weights_only=False)
    content["args"].seq_length = 64
    torch.save(content, file)
    convert(tmp_path / "run", out)
    config = models.config(out)
    assert (config["max_position_embeddings"], config["rms_norm_eps"]) == (777, 3.7e-7)
