"""What is known of a format without importing it."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib import import_module
from typing import NamedTuple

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

    def claims(self, location: Location, names: list[str]) -> bool:
        """`names` are those in the folder, or that of the file."""
        is_marked = any(fnmatchcase(name, marker) for marker in self.markers for name in names)
        return is_marked and (self.confirms is None or self.confirms(location))
