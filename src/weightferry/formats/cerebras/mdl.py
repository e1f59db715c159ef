"""A `.mdl` file, whichever container it is: the weights, and what a training run adds to them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from weightferry.containers import torch_file, trees
from weightferry.containers.documents import MOST_DEPTH, Document, parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.cerebras.params import nested
from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import DamagedError
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Tensor

MODEL, METADATA = "model", "__metadata__"
_HDF5 = b"\x89HDF"


class Contents(NamedTuple):
    """What a `.mdl` file holds, as far as a conversion of its weights needs to know."""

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


class Run(NamedTuple):
    """What a training run has beside its weights."""

    sections: dict[str, Any]
    order: list[str]  # of the weights, in which the optimizer numbers them

    def in_order(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The learned positions are matched without `embed`, which release 2.1 added."""
        places = {name.replace(".embed.", "."): place for place, name in enumerate(self.order)}
        names = sorted(weights, key=lambda n: places.get(n.replace(".embed.", "."), len(places)))
        return {name: weights[name] for name in names}


def read(file: Location) -> Contents:
    file.refuse_lfs_pointer()
    start = file.read(0, min(file.size, 4))
    if start == _HDF5:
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
    """A leaf is named by its path, joined with dots, so the weights need no pickled tree."""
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


def read_state(file: Location) -> dict[str, Any]:
    """The whole nested state dict but its metadata, with lazy tensors."""
    if file.read(0, 4) != _HDF5:
        archive = TorchFile.open(file)

        def leaf(path: str, value: Any) -> Any:
            is_plain = value is None or isinstance(value, int | float | str)
            return value if is_plain else archive.tensor(value, path)

        with parsing(file, "state dict"):
            return _sections(archive.content, leaf)
    from weightferry.containers.hdf5 import Hdf5File
    from weightferry.formats.cerebras.hdf5_state import leaves_of

    with Hdf5File.open(file) as hdf5:
        leaves = leaves_of(hdf5)
        return _sections(leaves.skeleton(), lambda path, _: leaves.leaf(path))


def _sections(state: dict[str, Any], leaf: Callable[[str, Any], Any]) -> dict[str, Any]:
    return {key: trees.mapped(node, leaf, key) for key, node in state.items() if key != METADATA}


def lay_out(
    name: str,
    tensors: Mapping[str, Tensor],
    links: Mapping[str, str],
    release: Release,
    run: Run | None,
) -> OutputFile:
    """Writes no metadata, since a trainer rejects that of another release, and accepts none."""
    weights = {**tensors, **{alias: tensors[original] for alias, original in links.items()}}
    if run:
        weights = run.in_order(weights)
    if release < (2, 0):
        return torch_file.lay_out(name, {MODEL: weights})
    from weightferry.formats.cerebras import hdf5_state

    paths = {f"{MODEL}.{alias}": f"{MODEL}.{original}" for alias, original in links.items()}
    return hdf5_state.lay_out(
        name, {MODEL: weights, **(run.sections if run else {})}, paths, release
    )
