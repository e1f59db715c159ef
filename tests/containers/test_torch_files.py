"""torch.save's zip, judged by torch and by zipfile."""

import io
import zipfile
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import files

from weightferry import DamagedError
from weightferry.containers import torch_file, zips
from weightferry.containers.torch_file import TorchFile
from weightferry.storage import locate
from weightferry.tensors import DType, Region, Zeros


def read(path):
    archive = TorchFile.open(locate(path))
    return {name: archive.tensor(value, name) for name, value in archive.entries(archive.content)}


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_we_write(out, mmap):
    tensors = files.of_every_dtype()
    content = {"model": {name: files.InMemory(t) for name, t in tensors.items()}, "iteration": 7}
    path = files.write([torch_file.lay_out("a.pt", content)], out) / "a.pt"
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert loaded["iteration"] == 7
    files.assert_equal(loaded["model"], tensors)
    assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize("protocol", [2, 4])
def test_we_read_what_torch_saves(tmp_path, protocol):
    base = torch.arange(120.0).reshape(4, 5, 6)
    views = {
        "transposed": base.permute(2, 0, 1),
        "strided": base[1:, ::2, 3],
        "broadcast": base[0, 0].expand(3, 6),
        "parameter": torch.nn.Parameter(base[2]),
    }
    tensors = files.of_every_dtype() | views
    torch.save(tensors, tmp_path / "é b.pt", pickle_protocol=protocol)
    files.assert_equal(read(tmp_path / "é b.pt"), {n: t.detach() for n, t in tensors.items()})


def test_a_file_saved_without_crcs_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": torch.ones(3)}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    files.assert_equal(read(tmp_path / "a.pt"), {"a": torch.ones(3)})


def fill_in(outline, contents):
    """The archive, as the engine would complete it."""
    data = bytearray(outline.between[-1].offset + outline.between[-1].size)
    for offset, size, content, *_ in outline.between:
        data[offset : offset + size] = content
    for content, place in zip(contents, outline.placeholders, strict=True):
        data[place.offset : place.offset + place.size] = content
        for at in place.crc_at:
            data[at : at + 4] = zlib.crc32(content).to_bytes(4, "little")
    return bytes(data)


NAMES = st.text("abc/._0", min_size=1, max_size=80).filter(lambda name: name[-1] != "/")


@given(
    st.dictionaries(NAMES, st.tuples(st.binary(max_size=3000), st.booleans()), max_size=6),
    st.none() | st.integers(0, 4095),
)
def test_any_outline_is_a_zip_with_aligned_members(tmp_path_factory, members, at):
    outline = zips.outline(
        [
            (n, zips.Placeholder(len(data), at) if late else data)
            for n, (data, late) in members.items()
        ]
    )
    whole = fill_in(outline, [data for data, late in members.values() if late])
    theirs = zipfile.ZipFile(io.BytesIO(whole))
    assert theirs.testzip() is None
    assert theirs.namelist() == list(members)
    path = tmp_path_factory.getbasetemp() / "outline.zip"
    path.write_bytes(b"before" + whole + b"after")
    ours = zips.Archive(Region(locate(path), 6, len(whole)))
    for name, (data, late) in members.items():
        assert theirs.read(name) == ours.read(name, 3000) == data
        start = ours.region_of(name).offset - 6
        assert start % 4096 == at if late and at is not None else start % 64 == 0


def test_members_past_4_gib_use_zip64(tmp_path):
    last = torch.arange(5.0)
    content = {"huge": Zeros((2**32 + 3,), DType.uint8), "last": files.InMemory(last)}
    with (tmp_path / "a.pt").open("wb") as sparse:
        planned = torch_file.lay_out("a.pt", content)
        for extent in planned.extents:
            sparse.seek(extent.offset)
            if isinstance(extent.content, bytes):
                sparse.write(extent.content)
            elif extent.label == "last":
                sparse.write(last.numpy().tobytes())
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=True)
    assert loaded["huge"].shape == (2**32 + 3,)
    assert torch.equal(loaded["last"], last)
    assert zipfile.ZipFile(tmp_path / "a.pt").getinfo("archive/data/0").file_size == 2**32 + 3
    files.assert_equal({"last": read(tmp_path / "a.pt")["last"]}, {"last": last})


@pytest.mark.parametrize(
    ("content", "options", "complaint"),
    [
        ({"a": torch.ones(2)}, {"_use_new_zipfile_serialization": False}, "torch 1.5"),
        ({"a": torch.ones(2).to_sparse()}, {}, "a should be a tensor"),
        ({"a": torch.ones(2, dtype=torch.complex128)}, {}, "cannot decode"),
        ({"a": torch.ones(2)._neg_view()}, {}, "negates"),
        ([torch.ones(2)], {}, "no dictionary of weights"),
        ({("a", 1): torch.ones(2)}, {}, "is a tuple, not a name"),
    ],
)
def test_what_is_no_plain_tensor_is_refused(tmp_path, content, options, complaint):
    torch.save(content, tmp_path / "a.pt", **options)
    with pytest.raises(DamagedError, match=f"a.pt.*{complaint}"):
        read(tmp_path / "a.pt")


def test_the_format_before_zip_is_named_by_whatever_opens_it_first(tmp_path):
    torch.save({"a": torch.ones(2000)}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    for opening in (torch_file.require_archive, torch_file.pickle_in):
        with pytest.raises(DamagedError, match=r"torch 1\.5"):
            opening(locate(tmp_path / "a.pt"))


def test_a_dictionary_that_holds_itself_is_refused(tmp_path):
    content = {}
    content["again"] = content
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(DamagedError, match="past the limits"):
        read(tmp_path / "a.pt")


def test_a_repacked_archive_is_read_unless_it_is_compressed(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "a.pt")
    for name, method in (("stored.pt", zipfile.ZIP_STORED), ("packed.pt", zipfile.ZIP_DEFLATED)):
        with (
            zipfile.ZipFile(tmp_path / "a.pt") as old,
            zipfile.ZipFile(tmp_path / name, "w", method) as new,
        ):
            for member in old.namelist():
                new.writestr(member, old.read(member))
    files.assert_equal(read(tmp_path / "stored.pt"), {"a": torch.ones(2)})
    with pytest.raises(DamagedError, match="is compressed"):
        read(tmp_path / "packed.pt")
