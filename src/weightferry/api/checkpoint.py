"""`open`: a checkpoint of any format, described from its headers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Unpack

from weightferry.api import fitting
from weightferry.api.reading import Reading, SourceOptions, read
from weightferry.model import Architecture, Findings
from weightferry.model.restating import losses
from weightferry.storage import Address
from weightferry.tensors import Tensor


class Checkpoint:
    """Holds no file open and no weight in memory."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        source = reading.source
        self.path: str = str(source.folder)
        self.format: str = source.format
        self.container: str = source.container
        self.parallelism: dict[str, int] = source.parallelism
        self.architecture: Architecture = source.model.architecture
        self.dtypes: dict[str, int] = {
            str(dtype): count for dtype, count in source.model.parameters_by_dtype().items()
        }
        self.parameters: int = sum(self.dtypes.values())
        self.side_files: list[str] = sorted(source.model.files)
        self.notes: list[str] = reading.findings.notes
        self.left_behind: list[str] = reading.findings.left_behind
        self.refusals: list[str] = reading.findings.refusals

    def __repr__(self) -> str:
        return f"<Checkpoint {self.format} {self.path!r}, {self.parameters:,} parameters>"

    @cached_property
    def family(self) -> str | None:
        """The Hugging Face `model_type` that computes the same, if there is one."""
        from weightferry.formats.hf.config import choose_family

        family, held = choose_family(self._reading.model, None)
        return None if losses(self.architecture, held) else family.model_type

    @property
    def config(self) -> dict[str, Any]:
        """The `config.json` that converting to `hf` would write."""
        return self._as_hf[0]

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The tensors that converting to `hf` would write, by their names there."""
        return self._as_hf[1]

    @cached_property
    def _as_hf(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        from weightferry.formats.hf.config import choose_family
        from weightferry.formats.hf.format import as_stored

        model = self._reading.model
        family, held = choose_family(model, None)
        findings = Findings(accept=self._reading.findings.accept)
        return as_stored(fitting.fit(model, held, "hf", None, findings), family)


def open(source: Address, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Open a checkpoint, or raise the `WeightferryError` that converting it would."""
    reading = read(source, **options)
    reading.findings.stop_if_refused()
    return Checkpoint(reading)
