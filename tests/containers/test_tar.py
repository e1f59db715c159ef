"""A tar archive as a folder."""

import io
import tarfile

import pytest

from weightferry import DamagedError
from weightferry.containers.tar import TarPath
from weightferry.storage import LocalPath


def with_hard_link(file, target):
    first, link = tarfile.TarInfo("./first"), tarfile.TarInfo("./second")
    first.size, link.type, link.linkname = 4, tarfile.LNKTYPE, target
    with tarfile.open(file, "w") as archive:
        archive.addfile(first, io.BytesIO(b"data"))
        archive.addfile(link)
    return TarPath.open(LocalPath(file))


def test_a_hard_link_to_an_earlier_member_is_that_member(tmp_path):
    assert (with_hard_link(tmp_path / "a.nemo", "./first") / "second").read_all(9) == b"data"


def test_a_hard_link_to_anything_else_is_refused(tmp_path):
    (tmp_path / "beside").touch()
    with pytest.raises(DamagedError, match="is a link or leads outside"):
        with_hard_link(tmp_path / "a.nemo", "beside")
