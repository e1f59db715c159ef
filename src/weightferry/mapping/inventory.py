"""A source's tensors by name. Each must be taken, be a known non-weight, or be dropped by name."""

import shlex
from collections.abc import Collection, Mapping

from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.plan import Check
from weightferry.tensors import Tensor


class Inventory:
    """The tensors of a source that no rule has taken yet."""

    def __init__(
        self,
        where: object,
        tensors: Mapping[str, Tensor],
        findings: Findings,
        stored_names: Mapping[str, str] | None = None,
    ) -> None:
        """`stored_names` has the names on disk, where a reader has tidied them."""
        self.where = where
        self._untaken = dict(tensors)
        self._findings = findings
        self._stored_names = stored_names or {}

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def untaken(self) -> list[str]:
        return list(dict.fromkeys(map(self.stored_name, self._untaken)))

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def take(self, name: str) -> Tensor:
        return self._untaken.pop(name)

    def take_copy(self, name: str, original: Tensor, why: str, way_out: str = "") -> None:
        """Take a tensor that must equal `original`, if it is there. The data is compared later."""
        stored = self.stored_name(name)
        if self._untaken.get(name) is original:  # a link, which needs no comparing
            self.take(name)
        elif name in self and not self._findings.drops(stored):
            complaint = (
                f"{self.where}: {why}, but the stored {stored} differs. "
                f"{way_out}To leave it out, pass --drop {shlex.quote(stored)}."
            )
            self._findings.checks.append(Check(original, self.take(name), complaint))

    def take_tied_head(self, name: str, embedding: Tensor) -> None:
        way_out = "To keep both, pass --set tie_word_embeddings=false. "
        self.take_copy(name, embedding, "its head is declared tied to its embedding", way_out)

    def close(self, unlisted: Collection[str] = ()) -> None:
        """Refuse each tensor that is left, unless `--drop` names it or the index omits it."""
        unused = self.untaken()
        if cut := [name for name in unused if name in unlisted and not self._findings.drops(name)]:
            self._findings.leave_behind(
                f"tensors that neither the index nor the config calls for: {some(cut)}"
            )
            self._findings.left_out.update(cut)
            unused = [name for name in unused if name not in self._findings.left_out]
        if dropped := [name for name in unused if self._findings.drops(name)]:
            self._findings.leave_behind(f"dropped tensors: {some(dropped)}")
            self._findings.left_out.update(dropped)
        if unknown := [name for name in unused if not self._findings.drops(name)]:
            self._findings.refusals.append(
                f"{self.where} has tensors for which the model that its settings describe has no "
                f"place: {some(unknown)}. Correct a setting with --set, or leave them out with "
                f"--drop GLOB, as in --drop {shlex.quote(unknown[0])}."
            )
