"""What is known of a format without importing it."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Literal, NamedTuple

from weightferry.errors import UsageError
from weightferry.formats.interface import Format, SourceFormat
from weightferry.storage import Location


class Entry(NamedTuple):
    """A format's names, the files that mark it, and where its code is."""

    name: str
    summary: str
    implementation: str  # module:attribute, within this package
    markers: tuple[str, ...] = ()  # a folder with such an entry, or such a file, is in this format
    other_names: tuple[str, ...] = ()  # of its variants, such as releases
    configs: tuple[str, ...] = ()  # the names of its config files, for `convert_config`
    # For markers that other formats have too: a closer look at a location that has one of them.
    confirms: Callable[[Location], bool] | None = None

    def reader(self) -> SourceFormat:
        module, _, attribute = self.implementation.partition(":")
        found: SourceFormat = getattr(import_module(f"{__package__}.{module}"), attribute)
        return found.named(self.name)

    def load(self) -> Format:
        """The format as a target. Only those in `ENTRIES` are written."""
        found = self.reader()
        assert isinstance(found, Format)
        return found

    def require_options(self, side: Literal["to"], given: Mapping[str, object]) -> None:
        """Refuse an option that only other formats have as a target."""
        from weightferry.formats import ENTRIES

        for name, value in given.items():
            if value is not None and not hasattr(self.load(), name):
                takers = ", ".join(entry.name for entry in ENTRIES if hasattr(entry.load(), name))
                raise UsageError(
                    f"--{name.replace('_', '-')} does not apply to --{side} {self.name}. "
                    f"It is for {takers}."
                )

    def claims(self, location: Location, names: list[str]) -> bool:
        """`names` are those in the folder, or that of the file."""
        is_marked = any(fnmatchcase(name, marker) for marker in self.markers for name in names)
        return is_marked and (self.confirms is None or self.confirms(location))
