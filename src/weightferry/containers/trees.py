"""Nested dictionaries, lists and tuples, and the `TreeSpec` in which torch records their shape."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from weightferry.containers.documents import require_shallow
from weightferry.containers.pickling import Global, Instance

_KINDS = dict, list, tuple


def _kind(node: Any) -> type | None:
    return next((kind for kind in _KINDS if isinstance(node, kind)), None)


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node if _kind(node) else ())


def _built(kind: str, keys: Any, children: list[Any]) -> Any:
    """Any mapping becomes a dictionary."""
    if kind.endswith(("list", "tuple")):
        return tuple(children) if kind.endswith("tuple") else children
    return dict(zip(keys, children, strict=True))


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no dictionary, list or tuple, with its dotted path."""
    if _kind(node) is None:
        yield path[1:], node
    for key, child in _items(node):
        yield from leaves(child, f"{path}.{key}")


def mapped(node: Any, leaf_at: Callable[[str, Any], Any], path: str, depth: int = 0) -> Any:
    """The same tree with other leaves."""
    require_shallow(depth)
    if (kind := _kind(node)) is None:
        return leaf_at(path, node)
    children = [mapped(child, leaf_at, f"{path}.{key}", depth + 1) for key, child in _items(node)]
    return _built(kind.__name__, node, children)


def pickled_spec(node: Any) -> Instance:
    """The `TreeSpec` of a tree, with the counts that some of torch's releases keep in it."""
    kind, children = _kind(node), [pickled_spec(child) for _, child in _items(node)]
    state = {
        "type": kind and Global("builtins", kind.__name__),
        "context": list(node) if kind is dict else None,
        "children_specs": children,
        "num_nodes": 1 + sum(child.state["num_nodes"] for child in children),
        "num_leaves": sum(child.state["num_leaves"] for child in children) if kind else 1,
        "num_children": len(children),
    }
    return Instance(Global("torch.utils._pytree", "TreeSpec" if kind else "LeafSpec"), state)


def from_pickled_spec(spec: Any, depth: int = 0) -> Any:
    """The tree that a `TreeSpec` describes, with None for each leaf."""
    require_shallow(depth)
    if (kind := spec.state["type"]) is None:
        return None
    if isinstance(kind, type) and issubclass(kind, dict):  # an OrderedDict
        name = "dict"
    else:  # dill refers to a built-in type by a call with its name
        name = kind.arguments[0] if kind.name == "_load_type" else kind.name
    children = [from_pickled_spec(child, depth + 1) for child in spec.state["children_specs"]]
    return _built(name, spec.state["context"], children)


def json_spec(tree: Any) -> list[Any]:
    """A preview for people, and then torch's `treespec_dumps`."""

    def described(node: Any) -> dict[str, Any]:
        kind = _kind(node)
        return {
            "type": kind and f"builtins.{kind.__name__}",
            "context": kind and json.dumps(list(node) if kind is dict else None),
            "children_spec": [described(child) for _, child in _items(node)],
        }

    return [mapped(tree, lambda path, leaf: "*", ""), json.dumps([1, described(tree)])]


def from_json_spec(spec: list[Any]) -> Any:
    def built(node: dict[str, Any], depth: int) -> Any:
        require_shallow(depth)
        if node["type"] is None:
            return None
        children = [built(child, depth + 1) for child in node["children_spec"]]
        return _built(node["type"], json.loads(node["context"] or "null"), children)

    return built(json.loads(spec[1])[1], 0)
