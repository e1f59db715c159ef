"""A `.mdl` file, whichever container it is: the weights, and what a training run adds to them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weightferry.containers import torch_file
from weightferry.containers.documents import MOST_DEPTH, Document
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.cerebras.params import nested
from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import DamagedError
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Tensor

MODEL, METADATA = "model", "__metadata__"


class Contents(NamedTuple):
    container: str
    weights: dict[str, Tensor]
    other_sections: list[str]
    metadata: Any  # a list with an entry for the run and for each later conversion
    saver: Release | None = None  # a converter saves for its own release or an older one

    def latest(self, key: str) -> Any:
        entries = self.metadata if isinstance(self.metadata, list) else []
        return entries[-1].get(key) if entries and isinstance(entries[-1], dict) else None

    def params(self) -> Document | None:
        return params if isinstance(params := self.latest("params"), dict) else None


def read(file: Location) -> Contents:
    file.refuse_lfs_pointer()
    start = file.read(0, min(file.size, 4))
    if start == b"\x89HDF":
        return _read_hdf5(file)
    if not start.startswith((b"PK", b"\x80")):
        raise DamagedError(file, "it is neither HDF5 nor a torch.save archive")
    archive = TorchFile.open(file)
    content = archive.content if isinstance(archive.content, dict) else {}
    entries = archive.entries(content.get(MODEL))
    weights = {name: archive.tensor(value, name) for name, value in entries if value is not None}
    others = [str(key) for key in content if key not in (MODEL, METADATA)]
    return Contents("torch.save", weights, others, content.get(METADATA))


def _read_hdf5(file: Location) -> Contents:
    """A leaf is named by its path, joined with dots, so the pickled tree is never needed."""
    from weightferry.containers.hdf5 import Hdf5File
    from weightferry.formats.cerebras.hdf5_state import leaves_of

    with Hdf5File.open(file) as hdf5:
        leaves, weights, metadata, others = leaves_of(hdf5), {}, {}, dict[str, None]()
        for path in leaves.paths():
            section, _, name = path.partition(".")
            if section == MODEL:
                if (tensor := leaves.tensor(path)) is not None:
                    weights[name] = tensor
            elif section == METADATA and path.count(".") < MOST_DEPTH:
                metadata[path] = leaves.value(path)
            else:
                others[section] = None
        if not weights:
            raise DamagedError(file, f"it has no weights under `{MODEL}`", "Name a checkpoint.")
        container = f"HDF5 {leaves.version}"
        return Contents(container, weights, [*others], nested(metadata).get(METADATA), leaves.saver)


def lay_out(
    name: str, tensors: Mapping[str, Tensor], links: Mapping[str, str], release: Release
) -> OutputFile:
    """With no metadata: a trainer rejects that of another release, and accepts none."""
    if release < (2, 0):
        copies = {alias: tensors[original] for alias, original in links.items()}
        return torch_file.lay_out(name, {MODEL: {**tensors, **copies}})
    from weightferry.formats.cerebras import hdf5_state

    return hdf5_state.lay_out(name, MODEL, tensors, links, release)
