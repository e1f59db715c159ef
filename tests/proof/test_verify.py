import os

import pytest
from support import command, models

from weightferry import StorageError, convert
from weightferry.formats import ENTRIES
from weightferry.storage.folder import FolderTarget


@pytest.fixture
def spoil(monkeypatch):
    """Has the disk flip a bit of the first file with these bytes, once it is written."""

    def arrange(marker):
        staged = FolderTarget.staged

        def spoilt(target):
            files = (path for path in sorted(staged(target).path.rglob("*")) if path.is_file())
            file = next(path for path in files if marker in path.read_bytes())
            data = bytearray(file.read_bytes())
            data[data.index(marker)] ^= 1
            file.write_bytes(data)
            return staged(target)

        monkeypatch.setattr(FolderTarget, "staged", spoilt)

    return arrange


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
@pytest.mark.parametrize("what", ["weight", "side file"])
def test_a_bit_that_the_disk_flipped_keeps_the_output_out_of_place(llama, out, spoil, entry, what):
    options = {"accept": models.accept_for(entry.name), "verify": True}
    assert convert(llama, out, entry.name, **options).verified
    before = models.contents(out)
    row = models.weights(llama)["model.layers.3.mlp.down_proj.weight"][7]
    spoil(bytes(row.view(models.torch.uint8)) if what == "weight" else b"m.content")
    with pytest.raises(StorageError, match="--verify"):
        convert(llama, out, entry.name, overwrite=True, **options)
    assert models.contents(out) == before
    assert sorted(os.listdir(out.parent)) == ["llama", "out"]


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_bit_in_a_setting_that_we_do_not_know_is_caught(llama, out, spoil, to):
    models.edit_config(llama, house_style="marker")
    spoil(b"marker")
    with pytest.raises(StorageError, match=r"differs from the source in .*\.json"):
        convert(llama, out, to, verify=True)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("gpt2", {"to": "megatron-legacy", "tp": 2, "pp": 2, "dtype": "float16"}),
        ("llama_attention_bias", {"to": "megatron"}),
        ("deepseek_v3", {"to": "megatron-torch", "ep": 2}),
        ("maverick", {"to": "nemo"}),
        ("gemma", {"to": "nemo"}),
        ("qwen3", {"dtype": "fp8"}),
    ],
)
def test_what_a_conversion_changes_on_purpose_passes(saved, out, recipe, options):
    assert convert(saved(recipe), out, verify=True, **options).verified


def test_the_command_says_that_it_verified(saved, out):
    assert "Verified" in command.run("convert", saved("llama"), out, "--verify").stdout
