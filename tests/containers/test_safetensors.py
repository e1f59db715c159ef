"""safetensors, judged by its own library."""

import json

import pytest
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from support import files

from weightferry import DamagedError, RefusedError
from weightferry.containers import safetensors
from weightferry.storage import locate


def test_the_library_loads_what_we_write(out):
    tensors = files.of_every_dtype()
    file = safetensors.lay_out("a", {name: files.InMemory(t) for name, t in tensors.items()})
    files.assert_equal(load_file(files.write([file], out) / "a"), tensors)


def test_we_read_what_the_library_saves(tmp_path):
    save_file(files.of_every_dtype(), tmp_path / "a", {"format": "pt"})
    files.assert_equal(safetensors.read(locate(tmp_path / "a")), files.of_every_dtype())


def entry(start, stop, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def with_header(path, header, size):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    return path


@pytest.mark.parametrize(
    ("header", "size", "complaint"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "b overlaps"),
        ({"a": entry(0, 8), "b": entry(12, 20)}, 20, "b overlaps another tensor or leaves a gap"),
        ({"a": entry(0, 8, [3])}, 8, "shape of a"),
        ({"a": entry(0, 8, [-1, -2])}, 8, "does not fit"),
        ({"a": entry(0, 8)}, 7, "truncated"),
        ({"a": entry(0, 8)}, 9, "1 bytes follow"),
        ({"a": {"dtype": "F32"}}, 0, "header"),
        pytest.param(b'{"a":' + b"[" * 200_000, 0, "header", id="deep"),
    ],
)
def test_we_refuse_what_the_library_refuses(tmp_path, header, size, complaint):
    path = with_header(tmp_path / "a.safetensors", header, size)
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(DamagedError, match=f"a.safetensors: .*{complaint}"):
        safetensors.read(locate(path))


def test_a_header_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "a").write_bytes((2**40).to_bytes(8, "little"))
    with pytest.raises(DamagedError, match="100 MB limit"):
        safetensors.read(locate(tmp_path / "a"))


def test_a_dtype_that_we_cannot_decode_is_named(tmp_path):
    path = with_header(tmp_path / "a", {"w": entry(0, 1, dtype="F4")}, 1)
    with pytest.raises(RefusedError, match="w has the dtype F4"):
        safetensors.read(locate(path))
