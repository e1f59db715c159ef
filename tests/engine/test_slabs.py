import io
import itertools
import threading
import time
import zipfile
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models, plans

import weightferry
from weightferry.containers import torch_file
from weightferry.engine import Budget
from weightferry.engine.workers import WorkerPool
from weightferry.plan import Check, OutputFile
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import windows
from weightferry.tensors.checksums import Runs

MIB = 1 << 20


@pytest.mark.parametrize(
    "options", [{"to": "megatron"}, {"to": "megatron-torch", "tp": 2, "pp": 2}]
)
def test_same_bytes_at_any_thread_count_and_slab_size(saved, tmp_path, monkeypatch, options):
    weightferry.convert(saved("mixtral"), tmp_path / "usual", **options)
    for threads, slab in [(1, 4096), (3, 12288), (16, 4096)]:
        monkeypatch.setattr(FolderTarget, "slab_size", lambda self, size, slab=slab: slab)
        weightferry.convert(saved("mixtral"), tmp_path / str(threads), threads=threads, **options)
        assert models.contents(tmp_path / str(threads)) == models.contents(tmp_path / "usual")


@pytest.mark.parametrize("slab", [2, 6, 50, 4096])
def test_crc_fields_may_straddle_slabs(tmp_path, out, slab):
    array, _, tensor = plans.stored(tmp_path / "source", (13, 7))
    file = torch_file.lay_out("a.pt", {"a": tensor, "b": tensor.permute(1, 0)})
    plans.execute([file], out, slab=slab)
    data = (out / "a.pt").read_bytes()
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    assert data.count(zlib.crc32(array).to_bytes(4, "little")) == 2  # descriptor and directory
    assert np.array_equal(torch.load(out / "a.pt")["b"].view(torch.uint16), array.T)


def _transposed(array, tensor):
    return {"t": (array.T, tensor.permute(1, 0))}


def _columns(array, tensor):
    return dict(zip("abcd", zip(np.hsplit(array, 4), tensor.chunk(1, 4), strict=True), strict=True))


def _write(parts, out, group="", **options):
    files = [OutputFile(name, tensor, group=group) for name, (_, tensor) in parts.items()]
    plans.execute(files, out, **options)
    for name, (expected, _) in parts.items():
        assert (out / name).read_bytes() == expected.tobytes()


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("route", [_transposed, _columns])
def test_each_byte_is_read_about_once_in_large_reads(tmp_path, out, route, threads):
    array, file, tensor = plans.stored(tmp_path / "source", (2100, 4000), crc=True)
    _write(route(array, tensor), out, "ranks", slab=MIB, threads=threads)
    assert sum(file.reads) <= 1.05 * array.nbytes
    assert len(file.reads) < 100


@pytest.mark.parametrize("read_cost", [512, MIB])
@pytest.mark.parametrize("limit", [20_000, 300_000, 3 * MIB])
@pytest.mark.parametrize("route", [_transposed, _columns])
def test_windows_keep_within_a_small_limit(tmp_path, out, monkeypatch, route, limit, read_cost):
    array, file, tensor = plans.stored(tmp_path / "source", (700, 3000), crc=True)
    file.read_cost, held, open_window = read_cost, [], windows.Windows._try_to_open

    def watched(self, *arguments):
        window = open_window(self, *arguments)
        held.append(self._held() + sum(map(len, self._spare)))
        return window

    monkeypatch.setattr(windows.Windows, "_try_to_open", watched)
    _write(route(array, tensor), out, "ranks", slab=MIB // 2, windows=limit)
    assert 0 < max(held) <= limit


def test_a_matrix_past_the_limit_is_still_read_in_large_requests_from_afar(tmp_path, out):
    array, file, tensor = plans.stored(tmp_path / "source", (2100, 4000))
    file.read_cost = MIB
    _write(_transposed(array, tensor), out, slab=MIB, windows=10 * MIB, threads=1)
    assert sum(file.reads) <= 2.2 * array.nbytes
    assert len(file.reads) < 100


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_experts_stacked_on_an_inner_axis_are_not_read_once_each(tmp_path, out, order):
    array, file, tensor = plans.stored(tmp_path / "source", (512, 16, 1024))
    _, _, other = plans.stored(tmp_path / "other", (2 * MIB,))
    files = []
    for number, expert in enumerate(tensor.unstack(1)):  # other weights lie between the experts
        files += [OutputFile(f"{number}", expert.permute(*order)), OutputFile(f"{number}+", other)]
    # Another array's window is what closes this one's.
    _, _, square = plans.stored(tmp_path / "square", (600, 600))
    for between in files[1::2]:
        between.append(square.permute(1, 0))
    plans.execute(files, out, slab=MIB // 4, threads=2)
    assert sum(file.reads) <= 2.2 * array.nbytes
    for number in range(16):
        assert (out / str(number)).read_bytes() == array[:, number].transpose(order).tobytes()


@pytest.mark.parametrize("rows", [300, 290])  # the second leaves padding unread
def test_a_flipped_source_bit_is_caught(tmp_path, out, rows):
    _, _, tensor = plans.stored(tmp_path / "source", (300, 100), crc=True)
    with (tmp_path / "source").open("r+b") as file:
        file.write(b"\xff\xff")
    with pytest.raises(weightferry.DamagedError, match="fail their CRC"):
        plans.execute([OutputFile("a", tensor.narrow(0, 0, rows))], out, slab=4096)
    assert [*tmp_path.iterdir()] == [tmp_path / "source"]


def test_a_failed_check_leaves_nothing(tmp_path, out):
    _, _, tensor = plans.stored(tmp_path / "source", (2, 100))
    with pytest.raises(weightferry.RefusedError, match="copies differ"):
        plans.execute(
            [OutputFile("a", tensor)], out, checks=[Check(*tensor.chunk(0, 2), "copies differ")]
        )
    assert [*tmp_path.iterdir()] == [tmp_path / "source"]


@given(st.data())
def test_runs_join_in_any_order_and_never_hold_a_wrong_sum(data):
    text = bytes(range(40))
    cuts = sorted({0, 40, *data.draw(st.lists(st.integers(0, 40)))})
    pieces = list(itertools.pairwise(cuts))
    again = data.draw(
        st.lists(st.sampled_from([*itertools.combinations(range(41), 2)]), max_size=4)
    )
    runs = Runs()
    for start, end in data.draw(st.permutations(pieces + again)):
        runs.add(start, end, zlib.crc32(text[start:end]))
    assert all(crc == zlib.crc32(text[start:end]) for start, end, crc in runs)
    assert {at for start, end, _ in runs for at in range(start, end)} == set(range(40))
    assert again or runs.crc_of(0, 40) == zlib.crc32(text)


def test_a_crew_raises_only_when_every_thread_has_stopped():
    started, finished = threading.Event(), []

    def work(task, worker):
        if task == "fail":
            started.wait()
            raise ValueError(task)
        started.set()
        time.sleep(0.05)
        finished.append(task)

    with pytest.raises(ValueError, match="fail"):
        WorkerPool(2, MIB).run(work, ["slow", "fail", "never"])
    assert finished == ["slow"]


@given(st.integers(192, 4096), st.integers(1, 500), st.integers(4, 48), st.integers(0, 40))
def test_the_budget_adds_up_to_less_than_the_ceiling(memory, threads, slab, held):
    budget = Budget.divide(memory * MIB, threads, slab * MIB, held=held * MIB, backlog=64 * MIB)
    assert 1 <= budget.threads <= threads
    assert budget.window_bytes >= 16 * MIB
    slabs = budget.threads + budget.waiting_slabs
    assert slabs * slab * MIB + budget.window_bytes < (memory - held - 50) * MIB
