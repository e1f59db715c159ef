"""What a conversion learns on its way and must tell the user, or stop for."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from weightferry.errors import RefusedError
from weightferry.plan import Check


class Kind(Enum):
    """Decides where an entry stands in a report."""

    WARNING = auto()  # the user must know it, or act on it
    NOTE = auto()  # something that was done
    LOSS = auto()  # a part of the source that the output lacks
    BOOKKEEPING = auto()  # the output lacks this too, but nobody will miss it


class Entry(NamedTuple):
    """One item of a report."""

    kind: Kind
    text: str
    about: str = ""  # a setting or a part of the source, by which a later stage can withdraw it


_NOTES = Kind.WARNING, Kind.NOTE
ACCEPTED = "--accept"  # what the warnings on accepted settings are about
OPTIMIZER_STATE = Entry(Kind.LOSS, "optimizer state", about="optimizer")


@dataclass
class Findings:
    """Collects the notes, losses, checks and refusals of one run, for its report."""

    drop: Collection[str] = ()  # the globs of `--drop`
    accept: Collection[str] = ()  # the settings of `--accept`
    checks: list[Check] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    objected_to: dict[str, str] = field(default_factory=dict)  # the reason, by setting
    left_out: set[str] = field(default_factory=set)  # stored tensors that the model does not use
    _entries: list[Entry] = field(default_factory=list)
    _used_drops: set[str] = field(default_factory=set)

    @classmethod
    def for_reading_back(cls) -> "Findings":
        """For reading our own output. If that has custom code, the user has accepted it already."""
        return cls(accept=["auto_map"])

    def copy(self) -> "Findings":
        """A source that was read once can be converted several times, each with its own copy."""
        return Findings(*(copy(getattr(self, each.name)) for each in fields(self)))

    def add(self, entry: Entry) -> None:
        if entry not in self._entries:
            self._entries.append(entry)

    def warn(self, text: str, *, about: str = "") -> None:
        """Say what the user must know or act on. The report puts it first."""
        self.add(Entry(Kind.WARNING, text, about))

    def note(self, text: str, *, about: str = "") -> None:
        """Say what was done, where that asks nothing of the user."""
        self.add(Entry(Kind.NOTE, text, about))

    def leave_behind(self, what: str, *, about: str = "") -> None:
        """Name a part of the source that the output lacks, and that the user may miss."""
        self.add(Entry(Kind.LOSS, what, about))

    def skip(self, what: str, *, about: str = "") -> None:
        """Name a framework's bookkeeping, which the output does not need."""
        self.add(Entry(Kind.BOOKKEEPING, what, about))

    def withdraw(self, about: str) -> None:
        """Take back the entries about something, since a later stage has made them untrue."""
        self._entries = [entry for entry in self._entries if entry.about != about]

    def about(self, subject: str) -> list[str]:
        return [entry.text for entry in self._entries if entry.about == subject]

    def notes_not_about(self, settings: Collection[str]) -> list[str]:
        return [e.text for e in self._entries if e.kind in _NOTES and e.about not in settings]

    @property
    def notes(self) -> list[str]:
        """The notes and the warnings."""
        return self._texts(*_NOTES)

    @property
    def warnings(self) -> list[str]:
        return self._texts(Kind.WARNING)

    @property
    def left_behind(self) -> list[str]:
        """The losses and the bookkeeping."""
        return self._texts(Kind.LOSS, Kind.BOOKKEEPING)

    @property
    def losses(self) -> list[str]:
        return self._texts(Kind.LOSS)

    def _texts(self, *kinds: Kind) -> list[str]:
        return [entry.text for entry in self._entries if entry.kind in kinds]

    def drops(self, name: str) -> bool:
        """Whether `--drop` names this tensor. The globs that do are marked as used."""
        globs = [glob for glob in self.drop if name == glob or fnmatchcase(name, glob)]
        self._used_drops.update(globs)
        return bool(globs)

    def idle_drops(self) -> list[str]:
        return [glob for glob in self.drop if glob not in self._used_drops]

    def object_to(self, setting: str, reason: str) -> None:
        """Refuse the conversion for a setting, or only warn if `--accept` names it."""
        self.objected_to[setting] = reason
        if setting in self.accept:
            self.warn(f"Accepted {setting}: {reason}", about=ACCEPTED)
        else:
            self.refusals.append(f"{reason} To convert anyway, pass --accept {setting}.")

    def stop_if_refused(self) -> None:
        """Refusals are collected, so that one run names them all and `inspect` can list them."""
        if self.refusals:
            raise RefusedError("\n".join(dict.fromkeys(self.refusals)))
