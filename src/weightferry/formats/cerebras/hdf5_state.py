"""How Cerebras keeps a nested state dict in HDF5.

Up to version 0.4 every leaf is a dataset whose attributes say what it is, and the tree is a pickle.
In 0.5 each leaf has a JSON record among the root's attributes, and the tree is JSON too.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from weightferry.containers import hdf5, trees
from weightferry.containers.hdf5 import Dataset, Hdf5File
from weightferry.containers.pickling import dumps
from weightferry.containers.unpickling import unpickle
from weightferry.dialects.cerebras.releases import Release
from weightferry.errors import DamagedError, RefusedError, show
from weightferry.plan import OutputFile
from weightferry.tensors import DType, Tensor
from weightferry.tensors.generated import Constant

_VERSION, _SAVER, _SPEC = "__version__", "__cstorch_version__", "__spec__"
_RECORD, _KIND = ".__metadata__", "__H5_TYPE__"
_UNSIGNED_SAVERS = {0.1: Release(1, 9), 0.2: Release(1, 9), 0.3: Release(1, 9), 0.4: Release(2, 0)}
_ARRAYS = ("TorchTensorH5Type", "NumpyArrayH5Type", "StoredTensorH5Type")
_CONSTANTS = ("DeferredFullTensor", "FullTensorH5Type")

_PLAIN = (
    *("ScalarH5Type", "StringH5Type", "NoneH5Type"),
    *("ScalarSerializer", "StringSerializer", "NoneSerializer"),
)


class Leaves(ABC):
    """The leaves of the state dict in a file, each under its path joined with dots."""

    def __init__(self, file: Hdf5File, version: float) -> None:
        self._file = file
        self.version = version
        self.saver = Release.parse(file.attributes.get(_SAVER)) or _UNSIGNED_SAVERS.get(version)

    @abstractmethod
    def paths(self) -> list[str]: ...

    @abstractmethod
    def tensor(self, path: str) -> Tensor | None:
        """None where None was saved, as for one name of a tied pair."""

    @abstractmethod
    def value(self, path: str) -> Any:
        """A number, a text or None. Any other object is given as the name of its kind."""

    @abstractmethod
    def _kind(self, path: str) -> object: ...

    @abstractmethod
    def skeleton(self) -> Any:
        """The nested state dict, with None for every leaf."""

    def leaf(self, path: str) -> Any:
        """A plain value or a tensor."""
        return self.value(path) if self._kind(path) in _PLAIN else self.tensor(path)

    def _not_held(self, path: str, kind: object) -> RefusedError:
        return RefusedError(
            f"{self._file.file} does not hold the values of {path}, but a {show(kind)}, which "
            "points to another file or must be run. Load the checkpoint with cerebras.pytorch and "
            "save it again with its tensors materialised."
        )


def _constant(shape: Any, dtype: DType, value: Any) -> Tensor:
    return Constant(tuple(map(int, shape)), dtype, float(value))


class _Datasets(Leaves):
    def paths(self) -> list[str]:
        return self._file.names()

    def _kind(self, path: str) -> object:
        return self._file.attributes_of(path).get(_KIND)

    def skeleton(self) -> Any:
        spec = unpickle(bytes.fromhex(self._file.attributes[_SPEC]), self._file.file)
        return trees.from_pickled_spec(spec)

    def tensor(self, path: str) -> Tensor | None:
        attributes = dict(self._file.attributes_of(path))
        if attributes.get(_KIND) == "DeferredH5Tensor" and attributes.get("link_to_self"):
            attributes = dict(self._file.attributes_of(path := attributes["key"]))
        kind = attributes.get(_KIND)
        if kind == "NoneH5Type" or attributes.get("is_none"):
            return None
        if "filepath" in attributes or kind not in (None, *_ARRAYS, *_CONSTANTS):
            raise self._not_held(path, kind or "filepath")
        dtype = DType.bfloat16 if attributes.get("is_bfloat16") else self._file.dtype_of(path)
        if kind in _CONSTANTS or attributes.get("is_constructible"):
            return _constant(attributes["shape"], dtype, attributes["fill_value"])
        return self._file.tensor(path, dtype)

    def value(self, path: str) -> Any:
        attributes = self._file.attributes_of(path)
        kind = attributes.get(_KIND)
        if kind == "ScalarH5Type":
            return self._file.scalar(path)
        if kind == "StringH5Type":
            return str(attributes["string_value"])
        return None if kind == "NoneH5Type" else f"<{kind}>"


class _Records(Leaves):
    def paths(self) -> list[str]:
        return [key.removesuffix(_RECORD) for key in self._file.attributes if key.endswith(_RECORD)]

    def _kind(self, path: str) -> object:
        return self._record(path)[1]["__TYPE__"]

    def skeleton(self) -> Any:
        return trees.from_json_spec(json.loads(self._file.attributes[_SPEC]))

    def _record(self, path: str, *, follow: bool = True) -> tuple[list[str], dict[str, Any]]:
        """The datasets of a leaf and its record, into which those that wrap it are merged."""
        entry = json.loads(self._file.attributes[path + _RECORD])
        objects = entry["__objects__"]
        record: dict[str, Any] = {}
        keys = [key for key in entry if key.endswith(_RECORD)]
        for key in sorted(keys, key=lambda key: key.removesuffix(_RECORD) in objects):
            if "jit_graph" in entry[key]:  # its objects are the graph's arguments
                return [], entry[key]
            record |= entry[key]
        if follow and record.get("__LINKED__"):
            return self._record(record["key"], follow=False)
        return objects, record

    def tensor(self, path: str) -> Tensor | None:
        objects, record = self._record(path)
        kind = record["__TYPE__"]
        if kind == "NoneSerializer":
            return None
        if kind == "DeferredFullTensor":
            return _constant(record["shape"], _dtype(record["dtype"]), record["fill_value"])
        if not record.get("__NUMPY__") or len(objects) != 1:
            raise self._not_held(path, kind)
        if "dtypes" in record:
            return self._file.tensor(objects[0], _dtype(record["dtypes"][0]))
        stored = self._file.dtype_of(objects[0])
        return self._file.tensor(
            objects[0], DType.bfloat16 if record.get("is_bfloat16") else stored
        )

    def value(self, path: str) -> Any:
        record = self._record(path)[1]
        other = None if record["__TYPE__"] == "NoneSerializer" else f"<{record['__TYPE__']}>"
        return record.get("scalar_value", record.get("string_value", other))


def _dtype(name: str) -> DType:
    return DType[name.removeprefix("torch.")]


def leaves_of(file: Hdf5File) -> Leaves:
    version = float(file.attributes.get(_VERSION, 0.1))
    if version < 0.5:
        return _Datasets(file, version)
    if version != 0.5:
        raise DamagedError(
            file.file, f"it has the format version {version}", "Upgrade weightferry."
        )
    if not file.attributes.get("__SUCCESS__"):
        raise DamagedError(file.file, "it is half written, as it lacks the mark __SUCCESS__")
    return _Records(file, version)


def lay_out(
    name: str, state: dict[str, Any], links: Mapping[str, str], release: Release
) -> OutputFile:
    """A nested state dict of tensors and plain values. `links` are the paths that name others."""
    leaves = {path: leaf for path, leaf in trees.leaves(state) if path not in links}
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    values = {path: leaf for path, leaf in leaves.items() if path not in tensors}
    root: dict[str, Any] = {_SAVER: f"{release.major}.{release.minor}.0"}

    if release < (2, 5):
        root |= {_VERSION: 0.4, _SPEC: dumps(trees.pickled_spec(state)).hex()}
        datasets = {
            path: Dataset(t, {_KIND: _ARRAYS[0], "is_bfloat16": t.dtype is DType.bfloat16})
            for path, t in tensors.items()
        }
        datasets |= {path: _as_dataset(value) for path, value in values.items()}
        return hdf5.lay_out(name, root, datasets, links)

    records: dict[str, dict[str, Any]] = {
        path: {
            "__TYPE__": "TorchTensorSerializer",
            "__TORCH__": True,
            "__NUMPY__": True,
            "shapes": [tensor.shape],
            "dtypes": [f"torch.{tensor.dtype}"],
        }
        for path, tensor in tensors.items()
    }
    for alias, path in links.items():
        records[alias] = {
            "__TYPE__": "LinkedObject",
            "__LINKED__": True,
            "__NONE__": True,
            "key": path,
        }
    records |= {path: _as_record(value) | {"__NONE__": True} for path, value in values.items()}
    root |= {_VERSION: 0.5, "__SUCCESS__": True, _SPEC: json.dumps(trees.json_spec(state))}
    for path, record in records.items():
        entry = {
            _SPEC: trees.json_spec({path: None}),
            "__objects__": [path],
            path + _RECORD: record,
        }
        root[path + _RECORD] = json.dumps(entry)
    datasets = {path: Dataset(tensor, records[path]) for path, tensor in tensors.items()}
    return hdf5.lay_out(name, root, datasets, {})


def _as_dataset(value: object) -> Dataset:
    if isinstance(value, int | float):
        dtype = {bool: DType.bool, int: DType.int64, float: DType.float64}[type(value)]
        return Dataset(Constant((), dtype, value), {_KIND: "ScalarH5Type"})
    unused = Constant((), DType.uint8, 0)
    if value is None:
        return Dataset(unused, {_KIND: "NoneH5Type"})
    return Dataset(unused, {_KIND: "StringH5Type", "string_value": value})


def _as_record(value: object) -> dict[str, Any]:
    if value is None:
        return {"__TYPE__": "NoneSerializer"}
    if isinstance(value, str):
        return {"__TYPE__": "StringSerializer", "string_value": value}
    return {"__TYPE__": "ScalarSerializer", "scalar_value": value}
