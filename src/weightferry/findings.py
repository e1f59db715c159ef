"""What a conversion learns on its way and must tell the user, or stop for."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase

from weightferry.errors import RefusedError
from weightferry.plan import Check


@dataclass
class Findings:
    """Collects the notes, losses, checks and refusals of one run, for its report."""

    drop: Collection[str] = ()  # the globs of `--drop`
    accept: Collection[str] = ()  # the settings of `--accept`
    notes: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    objected_to: dict[str, str] = field(default_factory=dict)  # the reason, by setting
    left_out: set[str] = field(default_factory=set)  # stored tensors that the model does not use
    _subjects: dict[str, str] = field(default_factory=dict)  # the setting, by note
    _used_drops: set[str] = field(default_factory=set)

    def copy(self) -> "Findings":
        """For one of several conversions of a source that was read once."""
        return Findings(*(copy(getattr(self, each.name)) for each in fields(self)))

    def note(self, text: str, *, about: str = "") -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._subjects[text] = about

    def notes_not_about(self, settings: Collection[str]) -> list[str]:
        return [text for text in self.notes if self._subjects.get(text) not in settings]

    def leave_behind(self, what: str) -> None:
        if what not in self.left_behind:
            self.left_behind.append(what)

    def drops(self, name: str) -> bool:
        globs = [glob for glob in self.drop if name == glob or fnmatchcase(name, glob)]
        self._used_drops.update(globs)
        return bool(globs)

    def idle_drops(self) -> list[str]:
        return [glob for glob in self.drop if glob not in self._used_drops]

    def object_to(self, setting: str, reason: str) -> None:
        self.objected_to[setting] = reason
        if setting in self.accept:
            self.note(f"Accepted {setting}: {reason}")
        else:
            self.refusals.append(f"{reason} To convert anyway, pass --accept {setting}.")

    def stop_if_refused(self) -> None:
        """Refusals are collected, so that one run names them all and `inspect` can list them."""
        if self.refusals:
            raise RefusedError("\n".join(dict.fromkeys(self.refusals)))
