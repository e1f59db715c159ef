"""The name parts that wrappers of a module add in training, and that are not the model's."""

from collections.abc import Collection

from weightferry.errors import DamagedError

# torch.compile, activation checkpointing, FSDP, XLA and Lightning each hold a module in an
# attribute of their own, which then shows in the names of its tensors.
_PRIVATE = frozenset(
    """_orig_mod _checkpoint_wrapped_module _fsdp_wrapped_module _fpw_module _orig_module
    _forward_module _original_module""".split()  # noqa: SIM905
)
_ALL = _PRIVATE | {"module"}  # DDP's, which a model of an unknown family may use for a real part


def unwrapped(name: str, wrappers: frozenset[str] = _ALL) -> str:
    parts = name.split(".")
    if wrappers.isdisjoint(parts):
        return name  # a copy of 300,000 names would take 30 MB
    return ".".join(part for part in parts if part not in wrappers)


def without_wrappers(
    names: Collection[str], where: object, *, known_family: bool = True
) -> dict[str, str]:
    """The stored names, by the names that they would have in a model that nothing wraps."""
    plain = [unwrapped(name, _ALL if known_family else _PRIVATE) for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    stored: dict[str, str] = {}
    for short, name in zip(plain, names, strict=True):
        if stored.setdefault(short, name) != name:
            raise DamagedError(
                where, f"it holds both {stored[short]} and {name}", "Save it with one of them."
            )
    return stored
