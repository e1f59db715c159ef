"""Damaged and odd input, in every format: a message that names the cause, and no output."""

import errno
import functools
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch
from support import command, models, samples

from weightferry import DamagedError, StorageError, WeightferryError, convert, diff
from weightferry.formats import ENTRIES
from weightferry.storage import disk

NAMES = [entry.name for entry in ENTRIES]
DOWN = "model.layers.3.mlp.down_proj.weight"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


@pytest.fixture(scope="module")
def written(saved, tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name) / "checkpoint"
        options = {"max_shard_size": "60kB"} if name in ("hf", "megatron") else {}
        options |= {"tp": 2, "pp": 2} if name.startswith("megatron-") else {}
        convert(saved("llama"), folder, name, accept=models.accept_for(name), **options)
        return folder

    return write


@pytest.fixture
def source(written, tmp_path):
    return lambda name: shutil.copytree(written(name), tmp_path / "source")


def refused(source, complaint, error=WeightferryError):
    before = set(os.listdir(source.parent))
    with pytest.raises(error, match=complaint):
        convert(source, source.with_name("out"))
    assert set(os.listdir(source.parent)) == before


def place_of_weight(folder, saved):
    marker = bytes(models.weights(saved("llama"))[DOWN][7, :20].view(torch.uint8))
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    file = next(path for path in files if marker in path.read_bytes())
    return file, file.read_bytes().index(marker)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("damage", ["cut", "cut by a byte", "empty", "LFS", "unwritten", "missing"])
def test_a_damaged_weight_file_is_named(saved, source, name, damage):
    file, place = place_of_weight(folder := source(name), saved)
    data = file.read_bytes()
    left = {"cut": data[:place], "cut by a byte": data[:-1], "empty": b"", "LFS": LFS}
    file.write_bytes(left.get(damage, bytes(len(data))))
    if damage == "missing":
        file.unlink()
    refused(
        folder,
        {"LFS": f"{file.name}: .*git lfs pull", "missing": folder.name}.get(damage, file.name),
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("megatron", "nemo"))])
def test_a_flipped_bit_fails_its_crc(saved, source, name):
    file, place = place_of_weight(folder := source(name), saved)
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)
    refused(folder, f"{file.name}: .*CRC", DamagedError)
    with pytest.raises(DamagedError, match="CRC"):
        diff(saved("llama"), folder)


@pytest.mark.parametrize("name", NAMES)
def test_without_any_one_file_it_is_refused_or_has_the_same_weights(saved, source, name):
    """As a checkpoint is that was half written, or half copied."""
    folder, refusals = source(name), 0
    for file in [path for path in sorted(folder.rglob("*")) if path.is_file()]:
        aside = file.rename(folder.with_name("aside"))
        try:
            found = diff(saved("llama"), folder)
            assert (found.weights, found.settings) == ([], []), file
        except WeightferryError:
            refusals += 1
        aside.rename(file)
    assert refusals >= 2


@pytest.mark.parametrize("place", ["../outside.safetensors", "/outside.safetensors"])
def test_an_index_that_leads_outside(source, place):
    file = (folder := source("hf")) / "model.safetensors.index.json"
    places = json.loads(file.read_text())["weight_map"] | {DOWN: place}
    file.write_text(json.dumps({"weight_map": places}))
    refused(folder, "index.json: .*outside the checkpoint", DamagedError)


@pytest.mark.parametrize(
    ("weights", "config", "complaint"),
    [
        ({"value_head.weight": torch.ones(2)}, {}, "value_head.weight.*--drop"),
        ({DOWN: None}, {}, f"lacks: {DOWN}"),
        ({DOWN: torch.ones(88, 48)}, {}, rf"{DOWN} has the shape \[88, 48\]"),
        ({DOWN: torch.ones(48, 88, dtype=torch.int8)}, {}, f"{DOWN} is int8"),
        ({}, {"num_key_value_heads": 4}, "k_proj.weight has the shape"),
        ({}, {"rope_parameters": {"rope_type": "spiral"}}, "config.json.*spiral"),
        ({}, {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "config.json.*awq"),
    ],
)
def test_weights_and_config_that_contradict_each_other(llama, weights, config, complaint):
    models.edit_weights(llama, weights)
    models.edit_config(llama, **config)
    refused(llama, complaint)


class Call:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["weight", "whole file", "metadata", "rank", "args"])
def test_a_call_where_data_belongs_never_runs(source, llama, tmp_path, where):
    call = Call(tmp_path / "ran")  # `refused` would see this folder
    if where in ("weight", "whole file"):
        folder, file = llama, llama / "pytorch_model.bin"
        torch.save(models.weights(llama) | {DOWN: call} if where == "weight" else call, file)
        (llama / "model.safetensors").unlink()
    elif where == "metadata":
        file = (folder := source("megatron")) / "release/.metadata"
        file.write_bytes(pickle.dumps(call))
    else:
        file = next((folder := source("megatron-torch")).rglob("*.pt"))
        file = folder / "release/mp_rank_00_000" / file.name
        content = torch.load(file, weights_only=False)
        torch.save(content | {"model" if where == "rank" else "args": call}, file)
    refused(folder, file.name, DamagedError)


def test_a_call_among_the_args_is_harmless(saved, source, tmp_path):
    file = (folder := source("megatron")) / "release/common.pt"
    content = torch.load(file, weights_only=False)
    content["args"].hook = Call(tmp_path / "ran")
    torch.save(content, file)
    assert diff(saved("llama"), folder).same
    assert not (tmp_path / "ran").exists()


def shared_lists():
    value = []
    for _ in range(100):
        value = [value, value]
    return value


@pytest.mark.parametrize("key", ["args", "hidden_size", "normalization", "iteration", "model"])
def test_a_value_that_shares_its_parts_is_not_spelt_out(source, key):
    folder = source("megatron-torch")
    for file in folder.rglob("*.pt"):
        content = torch.load(file, weights_only=False)
        (content if key in content else vars(content["args"]))[key] = shared_lists()
        torch.save(content, file)
    if key == "iteration":  # only compared between the ranks
        assert convert(folder, folder.with_name("out"), dry_run=True).parameters
    else:
        refused(folder, "model_optim_rng.pt")


@pytest.mark.parametrize("member", ["../outside", "/outside", "link"])
def test_a_tar_member_that_leads_outside(tmp_path, member):
    original = next(
        (samples.folders("nemo")["nemo1_llama_torch_dist"] / "checkpoint").glob("*.nemo")
    )
    with tarfile.open(path := shutil.copyfile(original, tmp_path / "a.nemo"), "a") as archive:
        info = tarfile.TarInfo(member)
        if member == "link":
            info.type, info.linkname = tarfile.SYMTYPE, "../outside"
        archive.addfile(info)
    refused(path, "a.nemo: .*outside", DamagedError)
    path.write_bytes(original.read_bytes()[: original.stat().st_size // 2])
    refused(path, "a.nemo: .*truncated", DamagedError)


@pytest.mark.parametrize("name", NAMES)
def test_a_read_error_names_the_file(saved, source, monkeypatch, name):
    file, place = place_of_weight(folder := source(name), saved)
    preadv = os.preadv

    def failing(descriptor, buffers, offset):
        if os.path.samestat(os.fstat(descriptor), file.stat()) and 0 <= place - offset < len(
            buffers[0]
        ):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", failing)
    refused(folder, f"{file.name}: Input/output error", StorageError)


def test_a_full_disk(llama, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk, "write", full)
    refused(llama, "No space left on device. Free some space", StorageError)


def run_after(preparation, *arguments, **options):
    script = f"import os, signal\n{preparation}\nfrom weightferry.cli import main\nmain()"
    line = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(line, stderr=subprocess.PIPE, text=True, check=False, **options)
    assert "Traceback" not in result.stderr
    return result


@pytest.mark.parametrize(
    ("failure", "complaint"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", "Interrupted"),
        ("bytearray(1 << 62)", "Out of memory"),
        ("1 / 0", "Please report it"),
    ],
)
def test_the_command_exits_with_2_whatever_stops_it(llama, out, failure, complaint):
    preparation = (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from weightferry.storage import disk\ndisk.write = lambda *_: {failure}"
    )
    result = run_after(preparation, "convert", llama, out)
    assert (result.returncode, out.exists()) == (2, False)
    assert complaint in result.stderr


def test_a_closed_pipe_does_not_change_the_exit_code(saved):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    result = run_after("", "diff", saved("llama"), saved("llama"), stdout=writing_end)
    os.close(writing_end)
    assert result.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_pickle_past_the_limits_is_refused_under_a_memory_cap(llama, out):
    (llama / "model.safetensors").unlink()
    with zipfile.ZipFile(llama / "pytorch_model.bin", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02}r\xff\xff\xff\x0f.")
    result = command.run(
        *("convert", llama, out),
        status=2,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28)),
    )
    assert "pytorch_model.bin: not a valid pickle (the memo index" in result.stderr


@pytest.mark.parametrize("name", NAMES)
def test_a_bom_crlf_spaces_and_accents_just_work(saved, source, tmp_path, name):
    folder = source(name).rename(tmp_path / "mon modèle [v2] #1 100%")
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".yaml", ".txt"):
            file.write_text(file.read_text() + "\n", "utf-8-sig", newline="\r\n")
    convert(folder, out := tmp_path / "für dich ?", verify=True)
    models.assert_same_weights(out, saved("llama"))
    assert diff(saved("llama"), out).same


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_side_file_that_was_cut_short_is_not_passed_on(llama, out, name, share):
    os.truncate(llama / name, int((llama / name).stat().st_size * share))
    with pytest.raises(DamagedError, match=name):
        convert(llama, out)
    assert not out.exists()
