"""The params document, with its `model` section in either layout."""

import shlex
from dataclasses import dataclass
from typing import Any

import msgspec

from weightferry.containers.documents import Document, parsing
from weightferry.dialects.cerebras import fields, mup, settings
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST, Release
from weightferry.errors import DamagedError, UsageError, show, some
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.model import Architecture
from weightferry.model.compare import real_differences


def _at(document: Any, *path: str) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def section(document: Document, name: str) -> Any:
    """One of a run's sections, such as `optimizer`, in either layout. Empty if it is absent."""
    return _at(_holder_of_sections(document), name) or {}


def _holder_of_sections(document: Document) -> Any:
    return _at(document, "trainer", "init") if "trainer" in document else document


def describes_a_model(document: Document) -> bool:
    return "trainer" in document or isinstance(document.get("model"), dict)


@dataclass(frozen=True)
class Params:
    """What we use of one params document."""

    where: object
    values: Values  # the model section, with dotted names for nested fields
    other_sections: list[str]
    has_trainer: bool
    pruned_are_nan: bool
    learning_rate_scale: Any

    @classmethod
    def of(cls, document: Document, where: object) -> "Params":
        if isinstance(document.get("trainer"), list):
            raise DamagedError(
                where, "it lists several trainers", "Keep the one of this checkpoint."
            )
        has_trainer = "trainer" in document
        parent = _holder_of_sections(document)
        if not isinstance(model := _at(parent, "model"), dict):
            raise DamagedError(
                where,
                "it has no section `model` or `trainer.init.model`",
                "Name the run's params YAML with --config.",
            )
        values: Values = {}
        for key, value in model.items():
            name = fields.ALIASES.get(key, str(key))
            if name in fields.GROUPS and isinstance(value, dict):
                values |= {f"{name}.{inner}": item for inner, item in value.items()}
            elif value is not None or name not in values:
                values[name] = value
        sections = [*parent, *document["trainer"]] if has_trainer else list(parent)
        return cls(
            where,
            values,
            [str(name) for name in sections if name not in ("model", "init")],
            has_trainer,
            _at(parent, "sparsity", "type") == "sideband",
            _at(parent, "optimizer", "adjust_learning_rate", mup.LEARNING_RATE_SCALE),
        )

    def architecture(
        self, oldest: Release, newest: Release, findings: Findings, corrections: Corrections
    ) -> Architecture:
        """As a release between these two builds it."""
        cfg = TypedConfig(self.values, self.where, findings, corrections)
        for key in self.values:
            if cfg.raw(key) is not None and not fields.is_known(key):
                findings.object_to(
                    key,
                    f"{self.where} has {key} = {show(cfg.raw(key))}, which is no field of the "
                    "Model Zoo's decoder and may change what the model computes.",
                )
        if oldest != newest:  # the layout and the fields narrow it down
            if self.has_trainer or "name" in cfg:
                oldest, newest = NEWEST, NEWEST
            elif "use_rms_norm" in cfg:
                oldest, newest = OLDEST, OLDEST
        values = self.values | settings.default_rotary_dim(cfg, oldest, newest)
        return settings.read(TypedConfig(values, self.where, findings, corrections), newest)

    def refuse_ignored(
        self, release: Release, findings: Findings, corrections: Corrections
    ) -> None:
        """Releases before 2.3 run without a field that they lack, and 2.3 without Gemma 2's."""
        # 1.9 hands the attention's own fields on, whatever they are.
        applied = {*corrections.values, fields.KEY_VALUE_HEADS, "name"}
        newer = [
            key
            for key in self.values.keys() & fields.FUNCTION.keys() - applied
            if release < fields.FUNCTION[key].first
        ]
        # The converter of 2.3 writes Gemma 2 whole. Its extra norms show that the fields apply.
        is_gemma_2 = release == (2, 3) and self.values.get("norm_first_sandwich")
        if release >= (2, 4) or is_gemma_2 or not newer:
            return
        as_run = {key: value for key, value in self.values.items() if key not in newer}
        ours = self.architecture(release, release, Findings(), corrections)
        theirs = Params.of({"model": as_run}, self.where).architecture(
            release, release, Findings(), corrections
        )
        if names := real_differences(ours, theirs):
            values = (f"{n}={msgspec.json.encode(getattr(theirs, n)).decode()}" for n in names)
            findings.refusals.append(
                f"{self.where} sets {some(names)} by fields that {release} ignores. To apply them, "
                f"pass --from {NEWEST}. If the run did ignore them, pass "
                f"{' '.join('--set ' + shlex.quote(value) for value in values)}."
            )

    def require_one_window(self, findings: Findings, corrections: Corrections) -> None:
        """Release 2.2 counts a window otherwise than later ones, so the release must be known."""
        later = {key for key, span in fields.FUNCTION.items() if span.first > (2, 2)}
        if self.has_trainer or later & self.values.keys():
            return
        older, newer = (
            self.architecture(release, release, Findings(), corrections)
            for release in (Release(2, 2), Release(2, 3))
        )
        if "sliding_window" in real_differences(older, newer):
            findings.refusals.append(
                f"{self.where} means a window of {older.sliding_window:,} tokens in release 2.2 "
                f"and of {newer.sliding_window:,} in later ones, and nothing tells the release. "
                "Pass --from cs-2.2 or --from cs-2.3."
            )

    def native(self, corrections: Corrections) -> Values:
        """What another release takes over, beyond the architecture."""
        values = self.values | corrections.values
        values[mup.LEARNING_RATE_SCALE] = self.learning_rate_scale
        with parsing(self.where, "model section"):
            plain: Values = msgspec.to_builtins(values, enc_hook=str, str_keys=True)
        return plain


def require_agreement(described: list[tuple[Params, Architecture]]) -> None:
    (first, ours), *others = described
    for other, theirs in others:
        if names := real_differences(ours, theirs):
            raise UsageError(
                f"{first.where} and {other.where} differ in {some(names)}. "
                "Name the params of this checkpoint with --config."
            )


def nested(values: Values) -> Document:
    """Dotted names as a document, in which numbered entries are a list."""
    groups: dict[str, Values] = {}
    document: Document = {}
    for key, value in values.items():
        head, dot, rest = key.partition(".")
        if dot:
            groups.setdefault(head, {})[rest] = value
        else:
            document[head] = value
    for head, members in groups.items():
        inner = nested(members)
        numbers = list(map(str, range(len(inner))))
        document[head] = [inner[n] for n in numbers] if set(inner) == set(numbers) else inner
    return document
