import errno
import os
import shutil
from pathlib import Path

import pytest
from support import models

import weightferry
from weightferry import StorageError, UsageError, convert
from weightferry.storage import disk


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def old(out):
    (out / "notes").mkdir(parents=True)
    (out / "notes/mine.txt").write_text("mine")
    (out / "model.safetensors").write_text("old")
    (out / "tokenizer.json").write_text("old")
    return models.contents(out)


def test_nothing_is_visible_until_all_of_it_is(llama, out):
    seen = []
    convert(llama, out, progress=lambda done, total: seen.append((done / total, out.exists())))
    assert seen[-1] == (1, False)
    assert sorted(os.listdir(out.parent)) == ["llama", "out"]
    models.assert_same_weights(llama, out)


@pytest.mark.parametrize("call", ["create", "write", "flush"])
def test_a_full_disk_leaves_nothing_not_even_parents(llama, out, monkeypatch, call):
    monkeypatch.setattr(disk, call, failing(errno.ENOSPC))
    with pytest.raises(StorageError, match="Free some space"):
        convert(llama, out / "a/b")
    assert os.listdir(out.parent) == ["llama"]


def test_too_little_disk_is_refused_first_and_shown_by_a_dry_run(llama, out, monkeypatch):
    usage = shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    report = convert(llama, out, dry_run=True)
    assert report.missing_disk_bytes == report.bytes - 1000
    with pytest.raises(StorageError, match="more than its disk has free"):
        convert(llama, out)
    assert os.listdir(out.parent) == ["llama"]


def test_the_space_that_an_earlier_run_took_counts_as_free(llama, out, monkeypatch):
    def preempt(done, total):
        if done == total:
            raise weightferry.errors.Preempted

    with pytest.raises(weightferry.errors.Preempted):
        convert(llama, out, progress=preempt)
    usage = shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert convert(llama, out).resumed_bytes


def test_a_folder_with_content_needs_overwrite(llama, out, old):
    with pytest.raises(UsageError, match=r"holds model.safetensors, notes.*--overwrite"):
        convert(llama, out)
    assert models.contents(out) == old
    report = convert(llama, out, overwrite=True)
    assert sorted(os.listdir(out)) == sorted([*report.files, "notes"])


def test_overwrite_keeps_the_old_output_if_writing_fails(llama, out, old, monkeypatch):
    monkeypatch.setattr(disk, "write", failing(errno.EIO))
    with pytest.raises(StorageError):
        convert(llama, out, overwrite=True)
    assert models.contents(out) == old


@pytest.mark.parametrize("victim", ["tokenizer.json", "config.json", "model.safetensors"])
def test_overwrite_puts_the_old_output_back_if_a_rename_fails(llama, out, old, monkeypatch, victim):
    rename, failed = Path.rename, []

    def flaky(self, to):
        if self.name == victim and not failed:
            failed.append(self)
            raise OSError(errno.EBUSY, "busy")
        return rename(self, to)

    monkeypatch.setattr(Path, "rename", flaky)
    with pytest.raises(StorageError, match="busy"):
        convert(llama, out, overwrite=True)
    assert models.contents(out) == old


@pytest.mark.parametrize("existed", [False, True])
def test_what_appears_during_the_run_is_not_replaced(llama, out, existed):
    def intrude(done, total):
        out.mkdir(exist_ok=True)
        (out / "theirs").write_text("theirs")

    if existed:
        out.mkdir()
    with pytest.raises(UsageError, match="holds theirs"):
        convert(llama, out, progress=intrude)
    assert models.contents(out) == {"theirs": b"theirs"}
    assert sorted(os.listdir(out.parent)) == ["llama", "out"]


@pytest.mark.parametrize("way", ["itself", "parent", "link", "blobs", "tokenizer"])
def test_overwrite_never_removes_the_source(llama, tmp_path, way):
    options = {}
    destination = {"itself": llama, "parent": tmp_path}.get(way, tmp_path / way)
    if way == "link":
        destination.symlink_to(llama)
    elif way == "blobs":  # as in the hub cache
        destination.mkdir()
        (llama / "model.safetensors").rename(destination / "abc")
        (llama / "model.safetensors").symlink_to(destination / "abc")
    elif way == "tokenizer":
        options["tokenizer"] = models.save_tokenizer(destination)
    before = models.contents(tmp_path)
    with pytest.raises(UsageError, match="a file of the source"):
        convert(llama, destination, "megatron", overwrite=True, **options)
    assert models.contents(tmp_path) == before


def test_an_empty_folder_or_mount_point_is_kept_and_filled(llama, out):
    (out / "lost+found").mkdir(parents=True)
    identity, beside = out.stat().st_ino, []
    report = convert(llama, out, progress=lambda *_: beside.extend(os.listdir(out.parent)))
    assert out.stat().st_ino == identity
    assert set(beside) == {"llama", "out"}  # the parent may be another file system
    assert sorted(os.listdir(out)) == sorted([*report.files, "lost+found"])


def test_a_link_as_the_destination_stays_a_link(llama, out, tmp_path):
    out.symlink_to(tmp_path / "élan vital")
    convert(llama, out)
    assert out.is_symlink()
    models.assert_same_weights(llama, tmp_path / "élan vital")


@pytest.mark.parametrize("destination", ["config.json", "config.json/out"])
def test_a_file_in_the_way_is_named(llama, destination):
    with pytest.raises(weightferry.WeightferryError, match=r"config\.json"):
        convert(llama, llama / destination)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux has direct writes")
@pytest.mark.parametrize("call", ["open", "pwrite"])
def test_writes_are_buffered_where_direct_ones_are_refused(llama, out, monkeypatch, call):
    import fcntl

    real, refused = getattr(os, call), []

    def picky(first, second, *rest, **options):
        if (second if call == "open" else fcntl.fcntl(first, fcntl.F_GETFL)) & os.O_DIRECT:
            refused.append(first)
            raise OSError(errno.EINVAL, "no direct writes")
        return real(first, second, *rest, **options)

    monkeypatch.setattr(os, call, picky)
    convert(llama, out)
    assert refused
    models.assert_same_weights(llama, out)


def test_a_source_that_changes_during_the_run_is_refused(llama, out):
    with pytest.raises(weightferry.DamagedError, match="changed while it was being read"):
        convert(llama, out, progress=lambda *_: os.utime(llama / "model.safetensors", (1, 1)))
    assert not out.exists()
