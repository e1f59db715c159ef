"""How Cerebras keeps a nested state dict in HDF5.

Up to version 0.4 every leaf is a dataset whose attributes say what it is, and the tree is a pickle.
In 0.5 each leaf has a JSON record among the root's attributes, and the tree is JSON too.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from weightferry.containers import hdf5
from weightferry.containers.hdf5 import Dataset, Hdf5File
from weightferry.containers.pickling import Global, Instance, dumps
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

Tree = Mapping[str, "Tree | None"]  # None is a leaf


class Leaves(ABC):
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
    name: str,
    section: str,
    tensors: Mapping[str, Tensor],
    links: Mapping[str, str],
    release: Release,
) -> OutputFile:
    """A state dict with one section, in which `links` are further names of tensors."""
    tree = {section: dict.fromkeys([*tensors, *links])}
    tensors = {f"{section}.{key}": tensor for key, tensor in tensors.items()}
    links = {f"{section}.{alias}": f"{section}.{key}" for alias, key in links.items()}
    root: dict[str, Any] = {_SAVER: f"{release.major}.{release.minor}.0"}

    if release < (2, 5):
        root |= {_VERSION: 0.4, _SPEC: dumps(_pickled_spec(tree)).hex()}
        datasets = {
            path: Dataset(t, {_KIND: _ARRAYS[0], "is_bfloat16": t.dtype is DType.bfloat16})
            for path, t in tensors.items()
        }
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
    root |= {_VERSION: 0.5, "__SUCCESS__": True, _SPEC: json.dumps(_json_spec(tree))}
    for path, record in records.items():
        entry = {_SPEC: _json_spec({path: None}), "__objects__": [path], path + _RECORD: record}
        root[path + _RECORD] = json.dumps(entry)
    datasets = {path: Dataset(tensor, records[path]) for path, tensor in tensors.items()}
    return hdf5.lay_out(name, root, datasets, {})


def _pickled_spec(tree: Tree | None) -> Instance:
    """torch's `TreeSpec`, with the counts that some of its releases keep."""
    children = [_pickled_spec(child) for child in (tree or {}).values()]
    state = {
        "type": tree and Global("builtins", "dict"),
        "context": tree and list(tree),
        "children_specs": children,
        "num_nodes": 1 + sum(child.state["num_nodes"] for child in children),
        "num_leaves": sum(child.state["num_leaves"] for child in children) or 1,
        "num_children": len(children),
    }
    return Instance(Global("torch.utils._pytree", "TreeSpec" if tree else "LeafSpec"), state)


def _json_spec(tree: Tree) -> list[Any]:
    """A preview for people, and then torch's `treespec_dumps`."""

    def preview(node: Tree | None) -> Any:
        return {key: preview(child) for key, child in node.items()} if node else "*"

    def described(node: Tree | None) -> dict[str, Any]:
        return {
            "type": node and "builtins.dict",
            "context": node and json.dumps(list(node)),
            "children_spec": [described(child) for child in (node or {}).values()],
        }

    return [preview(tree), json.dumps([1, described(tree)])]
