import errno
import fcntl
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import models, plans, stopping

import weightferry
from weightferry.engine.backlog import Backlog
from weightferry.errors import Preempted
from weightferry.plan import OutputFile
from weightferry.storage import disk
from weightferry.storage.memory import allocate
from weightferry.storage.target import OccupiedError

RANKS = {"to": "megatron-torch", "tp": 2}
FLAGS = ("--to", "megatron-torch", "--tp", 2)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    stopping.shrink(monkeypatch.setattr)


@pytest.fixture
def out(tmp_path):
    """Alone in its parent, so that any litter shows."""
    (tmp_path / "place").mkdir()
    return tmp_path / "place/out"


@pytest.fixture
def unbroken(llama, tmp_path):
    weightferry.convert(llama, tmp_path / "unbroken", **RANKS)
    return models.contents(tmp_path / "unbroken")


def assert_clean(out, expected):
    assert models.contents(out) == expected
    assert os.listdir(out.parent) == [out.name]
    assert not [*out.rglob(".weightferry*")]


def stop_after(share):
    def progress(done, total):
        if done > share * total:
            raise Preempted

    return progress


def preempt(source, out, share=0.5, **options):
    with pytest.raises(Preempted):
        weightferry.convert(source, out, progress=stop_after(share), threads=2, **options)


@pytest.mark.parametrize("seed", range(3))
def test_killed_at_random_points_it_carries_on(llama, out, unbroken, seed):
    counts = [random.Random(f"{seed} {run}").randint(7, 13) for run in range(2)]
    for count in counts:
        killed = stopping.run("SIGKILL", count, "convert", llama, out, *FLAGS, "--threads=2")
        assert killed.returncode == -signal.SIGKILL
        assert not out.exists()
    report = weightferry.convert(llama, out, **RANKS)
    # Lost at each kill: two entries, the slabs in flight, and those that are short.
    assert report.resumed_bytes >= (sum(counts) - 2 * 5) * stopping.SLAB
    assert_clean(out, unbroken)


def killed_at_change(count, run):
    changes = itertools.count(1)

    def watch(event, _):
        if event in {"os.rename", "os.mkdir", "os.remove", "os.rmdir"} and next(changes) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            sys.addaudithook(watch)
            run()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("old", [False, True])
def test_killed_before_any_change_to_the_file_system_it_recovers(llama, out, unbroken, old):
    options = RANKS | {"overwrite": old}
    mine = {"README.md": b"mine", "release/NOTES.md": b"mine"} if old else {}
    unbroken |= mine
    for count in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        if old:
            (out / "release/mp_rank_00").mkdir(parents=True)
            (out / "release/mp_rank_00/model_optim_rng.pt").write_text("old")
            (out / "release/common.pt").write_text("old")
            for name, content in mine.items():
                (out / name).write_bytes(content)
            (out / "latest_checkpointed_iteration.txt").write_text("old")
        before = models.contents(out)
        if not killed_at_change(count, lambda: weightferry.convert(llama, out, **options)):
            break
        seen = {k: v for k, v in models.contents(out).items() if not k.startswith(".weightferry")}
        assert seen in (before, unbroken) or "latest_checkpointed_iteration.txt" not in seen
        assert seen.items() >= mine.items()
        try:
            weightferry.convert(llama, out, **options)
        except OccupiedError:  # the kill came as the run removed the last of its work folder
            assert seen == unbroken
        assert_clean(out, unbroken)
    assert count > 10


def test_sigterm_keeps_the_work_out_of_sight(llama, out, unbroken):
    stopped = stopping.run("SIGTERM", 9, "convert", llama, out, *FLAGS, "--threads=1")
    assert stopped.returncode == 2
    assert "same command" in stopped.stderr
    assert not out.exists()
    again = stopping.run("SIGTERM", 0, "convert", llama, out, *FLAGS, "--json")
    assert json.loads(again.stdout)["resumed_bytes"] >= 9 * stopping.SLAB
    assert_clean(out, unbroken)


def test_ctrl_c_leaves_nothing(llama, out):
    stopped = stopping.run("SIGINT", 9, "convert", llama, out / "a/b", "--threads=1")
    assert stopped.returncode == 2
    assert "Traceback" not in stopped.stderr
    assert not os.listdir(out.parent)


def test_a_power_loss_loses_only_what_was_not_flushed(llama, out, unbroken, monkeypatch):
    cached, write, flush = [], disk.write, disk.flush

    def power_cut(done, total):
        if done > total / 2 and len(cached) > 2:
            raise SystemExit

    def flush_cached(path):
        for entry in [entry for entry in cached if entry[0] == path]:
            write(*entry)
            cached.remove(entry)
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "write", lambda to, at, data: cached.append((to, at, bytes(data))))
        patch.setattr(disk, "flush", flush_cached)
        patch.setattr("weightferry.engine.journal._ENTRY_BYTES", 7 * stopping.SLAB)
        patch.setattr("weightferry.storage.folder.FolderTarget.abandon", lambda t: t.suspend())
        with pytest.raises(SystemExit):
            weightferry.convert(llama, out, progress=power_cut, threads=1, **RANKS)
    assert cached
    (journal,) = out.parent.glob("*/*/journal")
    journal.write_bytes(journal.read_bytes() + b'\n{"done":[[30,""],\0\0\0')
    assert weightferry.convert(llama, out, **RANKS).resumed_bytes
    assert_clean(out, unbroken)


def test_a_changed_source_starts_afresh_even_with_its_old_size_and_date(llama, out):
    preempt(llama, out)
    file = llama / "model.safetensors"
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[8000] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not weightferry.convert(llama, out).resumed_bytes
    models.assert_same_weights(llama, out)
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize(
    ("change", "resumes"),
    [
        ({"dtype": "float16"}, False),
        ({"accept": ["rope_theta"]}, False),
        ({"threads": 3, "max_memory": "256MiB", "overwrite": True}, True),
    ],
)
def test_only_an_option_that_can_change_the_output_starts_afresh(llama, out, change, resumes):
    preempt(llama, out)
    assert bool(weightferry.convert(llama, out, **change).resumed_bytes) == resumes
    assert os.listdir(out.parent) == ["out"]


def test_damaged_work_starts_afresh(llama, out, unbroken):
    preempt(llama, out, **RANKS)
    os.truncate(next(out.parent.rglob("*.pt")), 100)
    assert not weightferry.convert(llama, out, **RANKS).resumed_bytes
    assert_clean(out, unbroken)


def test_it_carries_on_after_the_destination_was_made(llama, out, unbroken):
    preempt(llama, out, **RANKS)
    out.mkdir()
    assert weightferry.convert(llama, out, **RANKS).resumed_bytes
    assert_clean(out, unbroken)


def test_a_mistyped_cluster_does_not_cost_the_work(llama, out):
    preempt(llama, out)
    with pytest.raises(weightferry.UsageError, match="HOST:PORT"):
        weightferry.convert(llama, out, ray="127.0.0.1")
    assert weightferry.convert(llama, out).resumed_bytes


def test_a_second_run_is_refused_and_harms_nothing(llama, out, unbroken):
    command = stopping.command("SIGSTOP", 9, "convert", llama, out, *FLAGS)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        os.waitpid(first.pid, os.WUNTRACED)
        try:
            with pytest.raises(weightferry.UsageError, match="Another weightferry"):
                weightferry.convert(llama, out, overwrite=True)
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0
    assert_clean(out, unbroken)


@pytest.mark.parametrize("first", [RANKS, RANKS | {"dtype": "float16"}])
def test_without_locks_the_later_run_wins_whole(llama, out, unbroken, monkeypatch, first):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    def start_another(done, total):
        if done > total / 3:
            weightferry.convert(llama, out, **RANKS)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(weightferry.StorageError):
        weightferry.convert(llama, out, progress=start_another, threads=1, **first)
    assert_clean(out, unbroken)


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize(("rows", "share"), [(1000, 0.2), (990, 0.8)])
def test_source_crcs_span_a_restart_with_no_second_read(tmp_path, out, rows, share, damaged):
    """In the second case, the first run reads all of the tensor but its padding."""
    array, file, tensor = plans.stored(tmp_path / "source", (1000, 100), crc=True)
    if damaged:
        with file.path.open("r+b") as source:
            source.write(b"\xff\xff")
    files = [OutputFile("a", tensor.narrow(0, 0, rows)), OutputFile("b", bytes(200_000))]
    with pytest.raises(Preempted):
        plans.execute(files, out, slab=4096, fingerprint="same", progress=stop_after(share))
    if damaged:
        with pytest.raises(weightferry.DamagedError, match="fail their CRC"):
            plans.execute(files, out, slab=4096, fingerprint="same")
        assert not os.listdir(out.parent)
    else:
        assert plans.execute(files, out, slab=4096, fingerprint="same")
        assert sum(file.reads) < 1.1 * array.nbytes


def test_nothing_is_recorded_after_a_flush_that_failed(llama, out, unbroken, monkeypatch):
    flush, calls = disk.flush, itertools.count(1)

    def fail_once(path):
        if path.suffix == ".pt" and next(calls) == 3:
            time.sleep(0.05)  # for the other threads to get ahead
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        flush(path)

    preempt(llama, out, 0.1, **RANKS)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "flush", fail_once)
        with pytest.raises(weightferry.StorageError, match="Free some space"):
            weightferry.convert(llama, out, threads=4, **RANKS)
    assert weightferry.convert(llama, out, **RANKS).resumed_bytes
    assert_clean(out, unbroken)


def test_a_slab_that_gets_no_memory_ends_the_run(llama, out, monkeypatch):
    buffer, calls = Backlog.buffer, itertools.count(1)

    def fail_once(self, size):
        if next(calls) == 3:
            time.sleep(0.05)  # for a later slab to wait for this one's CRC
            return allocate(1 << 60)
        return buffer(self, size)

    monkeypatch.setattr(Backlog, "buffer", fail_once)
    with pytest.raises(MemoryError):
        weightferry.convert(llama, out, "megatron", threads=4)
    assert not os.listdir(out.parent)


def test_ctrl_c_after_the_commit_is_too_late_to_stop_it(llama, out, unbroken, monkeypatch):
    remove, calls = shutil.rmtree, itertools.count()

    def interrupt_once(path, **options):
        if path.name == "old" and not next(calls):
            raise KeyboardInterrupt
        remove(path, **options)

    weightferry.convert(llama, out)
    monkeypatch.setattr(shutil, "rmtree", interrupt_once)
    weightferry.convert(llama, out, overwrite=True, **RANKS)
    assert next(calls)
    assert_clean(out, unbroken)
