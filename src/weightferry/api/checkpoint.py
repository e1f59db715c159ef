"""`open`: a checkpoint of any format, described from its headers and read on demand."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, Unpack

from weightferry import formats
from weightferry.api.lazy_weight import LazyWeight
from weightferry.errors import UsageError, some
from weightferry.model import Architecture, parameters_by_dtype
from weightferry.model.adapter import AdapterSummary
from weightferry.model.edits import losses
from weightferry.options import SourceOptions, reject_unknown, settings_in
from weightferry.pipeline import accepted_names, adapters, unfinished_downloads
from weightferry.pipeline.input import Input
from weightferry.pipeline.load import load
from weightferry.pipeline.target import Target
from weightferry.pipeline.write import to_state_dict
from weightferry.pipeline.written import Written
from weightferry.proof.passes import Pass
from weightferry.state_dict import Training
from weightferry.storage import Address
from weightferry.tensors import DType, Tensor
from weightferry.tensors.dtypes import Bits

if TYPE_CHECKING:
    from weightferry.api.training_state import TrainingState


class Checkpoint:
    """A source that has been read from its headers. It holds no file open and no weight."""

    def __init__(self, found: Input) -> None:
        self._found = found
        source, model = found.source, found.known_model
        self.path: str = source.where
        self.format: str = source.format
        self.container: str = source.container
        self.parallelism: dict[str, int] = model.run.parallelism if model else {}
        summarise = source.summarise_adapter
        self.adapter: AdapterSummary | None = (
            summarise(source.state, found.findings) if summarise else None
        )
        if self.adapter:  # the model is then only the one that the adapter is for
            model, dtypes = None, parameters_by_dtype(source.state.tensors.values())
        else:
            dtypes = found.parameters_by_dtype()
        self.architecture: Architecture | None = model.architecture if model else None
        self.dtypes: dict[str, int] = {str(t): n for t, n in dtypes.items()}
        self.parameters: int = sum(self.dtypes.values())
        self.side_files: list[str] = sorted((model or source.state).files)
        self.notes: list[str] = list(found.findings.notes)
        self.warnings: list[str] = found.findings.warnings
        self.left_behind: list[str] = found.findings.left_behind
        self.losses: list[str] = found.findings.losses
        self.refusals: list[str] = list(dict.fromkeys(found.findings.refusals))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.format} {self.path!r}, {self.parameters:,} parameters>"

    @cached_property
    def family(self) -> str | None:
        """The Hugging Face `model_type` that computes the same, if there is one."""
        from weightferry.dialects.hf.config import choose_family

        if (model := self._found.known_model) is None:
            return None
        family, held = choose_family(model, None)
        return None if losses(model.architecture, held) else family.model_type

    @property
    def config(self) -> dict[str, Any]:
        """The `config.json` that converting to `hf` would write."""
        (config,) = self._as_hf.state.configs.values()
        return config.values

    @cached_property
    def weights(self) -> Mapping[str, LazyWeight]:
        """The tensors that converting to `hf` would write, by their names there."""
        return {name: self._lazy(tensor) for name, tensor in self._as_hf.state.tensors.items()}

    @cached_property
    def training_state(self) -> "TrainingState | None":
        """The optimizer state, or None if the checkpoint has only weights."""
        if (saved := self._found.source.state.saved_training) is None:
            return None
        from weightferry.api.training_state import TrainingState
        from weightferry.pipeline.slots import for_output

        def as_hf() -> Training:
            dialect, findings = formats.HUB.load().dialect, self._found.findings.copy()
            return for_output(self._found, self._as_hf.model, dialect, findings)

        return TrainingState(saved.settings(), as_hf, self._lazy)

    def _lazy(self, tensor: Tensor) -> LazyWeight:
        return LazyWeight(tensor, lambda part: Pass(self._found.locations).read(part))

    @contextmanager
    def checked_weights(self) -> Iterator[Mapping[str, LazyWeight]]:
        """`weights` for a reader of them all, with every check of the data that `convert` makes."""
        reading, lock = Pass(self._found.locations), threading.Lock()

        def read_in_turn(tensor: Tensor) -> Bits:
            with lock:
                return reading.read(tensor)

        unfinished_downloads.refuse(self._found.locations, self._found.findings)
        reading.enforce(self._found.findings.checks)
        yield {
            name: LazyWeight(tensor, read_in_turn)
            for name, tensor in self._as_hf.state.tensors.items()
        }
        reading.finish()

    def stream(self, framework: Literal["torch", "numpy"] = "torch") -> Iterator[tuple[str, Any]]:
        """`(name, tensor)` for one weight at a time, as vLLM's `load_weights` takes them."""
        if framework not in ("torch", "numpy"):
            raise UsageError(f"stream takes 'torch' or 'numpy', not {framework!r}.")
        with self.checked_weights() as weights:
            for name, weight in weights.items():
                yield name, weight.torch() if framework == "torch" else weight.numpy()

    @cached_property
    def _as_hf(self) -> Written:
        findings = self._found.findings.copy()
        findings.refusals.clear()  # `inspect` lists the tensors of a source that has some
        found, target = self._found, Target.of(formats.HUB.name, {})
        if found.adapter:
            state, *_ = target.format.lay_out_adapter(
                found.adapter, found.model, None, "", findings
            )
            return Written(state)
        return to_state_dict(found, target, findings)


class TransformersModel(Protocol):
    """A `transformers.PreTrainedModel`, without importing transformers."""

    def state_dict(self) -> Mapping[str, Any]: ...


AnySource = (
    Address | Checkpoint | TransformersModel | Mapping[str, Any] | tuple[Mapping[str, Any], Any]
)


def loaded(
    source: AnySource,
    options: SourceOptions,
    *,
    or_adapter: bool = False,
    dtype: DType | None = None,
) -> Input:
    """Reads any kind of source, but leaves its refusals in the findings for the caller to raise.

    A checkpoint that is already open keeps the options that it was opened with.
    """
    reject_unknown(options, SourceOptions)
    if not isinstance(source, Checkpoint):
        return load(source, options, or_adapter=or_adapter, dtype=dtype)
    if source.adapter and not or_adapter:
        raise adapters.needs_a_model(source.path, "this function")
    # `accept` is also for what a target would lose, which was not known when it was opened.
    if given := [name for name, value in options.items() if value and name != "accept"]:
        raise UsageError(f"{source.path} is already open. Give {some(given)} to `open`.")
    findings = source._found.findings.copy()
    findings.accept = [*findings.accept, *settings_in(options.get("accept"))]
    return replace(source._found, findings=findings)


def without_refusals(source: AnySource, options: SourceOptions) -> Input:
    _raise_refusals(found := loaded(source, options))
    return found


def _raise_refusals(found: Input) -> None:
    accepted_names.reject_unknown(found.findings)
    found.findings.stop_if_refused()


def open(source: AnySource, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Open a checkpoint or an adapter, or raise the `WeightferryError` that converting it would."""
    checkpoint = Checkpoint(found := loaded(source, options, or_adapter=True))
    _raise_refusals(found)
    return checkpoint
