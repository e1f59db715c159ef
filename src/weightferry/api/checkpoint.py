"""`open`: a checkpoint of any format, described from its headers and read on demand."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Unpack

from weightferry.api import accepting, fitting
from weightferry.api.lazy_weight import LazyWeight
from weightferry.api.options import SourceOptions, reject_unknown
from weightferry.api.reading import Reading, read
from weightferry.errors import UsageError, some
from weightferry.formats.interface import WriteOptions
from weightferry.model import Architecture, Findings, Model
from weightferry.model.restating import losses
from weightferry.proof.passes import Pass
from weightferry.storage import Address
from weightferry.tensors import Tensor
from weightferry.tensors.dtypes import Bits

if TYPE_CHECKING:
    from weightferry.formats.hf.family import Family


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

    @cached_property
    def weights(self) -> Mapping[str, LazyWeight]:
        """The tensors that converting to `hf` would write, by their names there."""

        def read_alone(tensor: Tensor) -> Bits:
            return Pass(self._reading.locations).read(tensor)

        return {name: LazyWeight(tensor, read_alone) for name, tensor in self._as_hf[1].items()}

    @contextmanager
    def checked_weights(self) -> Iterator[Mapping[str, LazyWeight]]:
        """`weights` for a reader of them all, with every check of the data that `convert` makes."""
        reading, lock = Pass(self._reading.locations), threading.Lock()

        def read_in_turn(tensor: Tensor) -> Bits:
            with lock:
                return reading.read(tensor)

        reading.enforce(self._reading.findings.checks)
        yield {name: LazyWeight(tensor, read_in_turn) for name, tensor in self._as_hf[1].items()}
        reading.finish()

    def stream(self, framework: Literal["torch", "numpy"] = "torch") -> Iterator[tuple[str, Any]]:
        """`(name, tensor)` for one weight at a time, as vLLM's `load_weights` takes them."""
        if framework not in ("torch", "numpy"):
            raise UsageError(f"stream takes 'torch' or 'numpy', not {framework!r}.")
        with self.checked_weights() as weights:
            for name, weight in weights.items():
                yield name, weight.torch() if framework == "torch" else weight.numpy()

    @cached_property
    def _as_hf(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        from weightferry.formats.hf.format import as_stored

        return as_stored(*fitted_to_hf(self._reading.model, self._reading.findings))


def fitted_to_hf(model: Model, findings: Findings) -> tuple[Model, "Family"]:
    from weightferry.formats.hf.config import choose_family
    from weightferry.formats.hf.format import HUGGING_FACE

    own = Findings(accept=findings.accept)
    fitted = fitting.fit_to(HUGGING_FACE, "hf", model, WriteOptions(), None, own)
    return fitted, choose_family(fitted, None)[0]


def reading_of(source: Address | Checkpoint, **options: Unpack[SourceOptions]) -> Reading:
    reading = unjudged_reading(source, options)
    accepting.reject_unknown(reading.findings)
    reading.findings.stop_if_refused()
    return reading


def unjudged_reading(source: Address | Checkpoint, options: SourceOptions) -> Reading:
    """Its refusals are not raised yet. A checkpoint that is open has options of its own."""
    reject_unknown(options, SourceOptions)
    if not isinstance(source, Checkpoint):
        return read(source, options)
    if given := [name for name, value in options.items() if value]:
        raise UsageError(f"{source.path} is already open. Give {some(given)} to `open`.")
    return source._reading


def open(source: Address, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Open a checkpoint, or raise the `WeightferryError` that converting it would."""
    return Checkpoint(reading_of(source, **options))
