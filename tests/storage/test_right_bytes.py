"""The bytes that are read are those of the model that the user means."""

import gzip
import os
import shutil
import subprocess

import pytest
import torch
from support import models, plans, samples, stopping

import weightferry
from weightferry import DamagedError, convert


@pytest.fixture
def source(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 512}
    return plans.save_llama(tmp_path / "source", num_hidden_layers=2, **sizes)


def test_two_dots_after_a_link_lead_where_the_system_says(tmp_path, llama, out):
    shutil.copytree(llama, meant := tmp_path / "far/llama")
    models.edit_weights(meant, {"model.norm.weight": torch.full([48], 7.0).bfloat16()})
    (tmp_path / "far/deep").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "far/deep")
    convert(tmp_path / "link/../llama", tmp_path / "link/../out")
    models.assert_same_weights(meant, tmp_path / "far/out")
    with pytest.raises(weightferry.UsageError, match="does not exist"):
        convert(tmp_path / "absent/../llama", out)


@pytest.mark.parametrize("how", ["in place", "by a rename"])
def test_a_source_rewritten_with_the_same_size_and_mtime_is_refused(source, out, how):
    file = source / "model.safetensors"
    before, data = file.stat(), file.read_bytes()

    def rewrite(done, total):
        new = file if how == "in place" else file.with_name("new")
        new.write_bytes(data[:-2] + b"\1\1")
        os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
        new.rename(file)

    with pytest.raises(DamagedError, match="changed while it was being read"):
        convert(source, out, progress=rewrite)
    assert not out.exists()


def test_a_killed_run_leaves_no_unpacked_archive(tmp_path, out):
    folders = samples.folders("nemo").values()
    archive = next(file for folder in folders for file in folder.rglob("*.nemo"))
    data = archive.read_bytes()
    (packed := tmp_path / "a.nemo").write_bytes(
        data if data[:2] == b"\x1f\x8b" else gzip.compress(data, 1)
    )
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    killed = stopping.run("SIGKILL", 3, "convert", packed, out, env=environment)
    assert killed.returncode < 0
    assert not os.listdir(temporary)
    subprocess.run(stopping.command("SIGKILL", 0, "convert", packed, out), check=True)
    assert weightferry.diff(archive, out).same
