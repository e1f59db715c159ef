"""DeepSpeed ZeRO: a model file with the parameters' shapes, and each rank's optimizer file.

The optimizer files hold the float32 master weights. At stages 1 and 2 the model file also has the
weights that the model ran with. At stage 3 those are only the masters, rounded.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from weightferry.containers.documents import parsing
from weightferry.dialects.hf import config
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.formats.hf.format import HUGGING_FACE
from weightferry.formats.interface import Source
from weightferry.formats.masters import NOT_TAKEN, check_of, report_absent, report_taken
from weightferry.formats.trainers import zero
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.optimizer.adam import Weights
from weightferry.formats.trainers.optimizer.deepspeed import ZeroAdam
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.formats.trainers.zero_files import ModelFile, ZeroStep
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS


@dataclass(frozen=True, kw_only=True)
class DeepSpeed(TrainerFormat):
    name: ClassVar = "deepspeed"
    container: ClassVar = "a file for each rank"

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        """`location` may be a step of Trainer, with the whole model beside DeepSpeed's folder."""
        if not location.is_dir() or not (folder := runs.deepspeed_step(location)):
            return super().read(location, options, findings)
        step = ZeroStep(folder)
        has_masters = step.has_optimizer and not step.model_parallel
        if options.wants_masters and has_masters:
            return super().read(folder, options, findings)
        _note_run_weights(options, findings, has_masters=has_masters)
        source = HUGGING_FACE.read(location, options, findings)
        state = source.state
        weights = Weights(location, state.tensors, state.configs[config.NAME].values)
        saved = ZeroAdam(folder, weights) if step.has_optimizer else None
        return replace(source, state=replace(state, saved_training=saved))

    def read_without_weights(self, location: Location, findings: Findings) -> Source | None:
        return HUGGING_FACE.read_without_weights(location, findings)

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        step = ZeroStep(folder)
        model, tensors = step.model, dict[str, Tensor]()
        takes_masters = options.wants_masters and step.has_optimizer
        if takes_masters or step.is_stage_3:
            masters = step.masters()
            for name, shape in step.shapes.items():
                dtype = DType.float32 if takes_masters else _type_in_run(step, name)
                tensors[name] = cast(masters[name], dtype).reshape(shape)
        if takes_masters:
            ran = {n: t for n, t in model.module.items() if t.shape == step.shapes.get(n)}
            report_taken((check_of(tensors[n], t, n, folder) for n, t in ran.items()), findings)
        else:
            _note_run_weights(options, findings, has_masters=step.has_optimizer)
        if step.is_stage_3:
            tensors |= _frozen(step)
        whole = model.module | tensors  # buffers are whole in the module
        whole |= {name: whole[to] for name, to in model.shared.items() if to in whole}
        empty = (name for name, t in whole.items() if t.shape == (0,) and name not in tensors)
        if step.is_stage_3 and (lost := next(empty, None)):
            raise DamagedError(
                folder,
                f"it has no values for {lost}, which was frozen or not given to the optimizer",
                "Save it with a current DeepSpeed, and with its frozen parameters.",
            )
        return Joined(whole, folder, partial(ZeroAdam, folder) if step.has_optimizer else None)


def _note_run_weights(options: ReadOptions, findings: Findings, *, has_masters: bool) -> None:
    if has_masters:
        findings.note(
            f"{NOT_TAKEN} For the optimizer's float32 master weights, which are more precise, pass "
            "--dtype float32."
        )
    else:
        report_absent(findings, wanted=options.wants_masters)


def _type_in_run(step: ZeroStep, name: str) -> DType:
    """The module's tensors are empty at stage 3, but they still have their types."""
    with parsing(step.folder, "DeepSpeed model file"):
        if (dtype := step.model.module[name].dtype) not in FLOATS:
            raise ValueError(f"{name} ran as {dtype}")
        return dtype


def _frozen(step: ZeroStep) -> dict[str, Tensor]:
    """At stage 3, each rank's model file has a piece of each frozen parameter."""
    tensors, ranks = {}, len(step.models)
    with parsing(step.folder, "DeepSpeed model file"):
        for name, shape in step.model.frozen.items():
            dtype = step.model.fragments[name].dtype
            piece = partial(_fragment, step.models, name, zero.share_of(shape, ranks), dtype)
            tensors[name] = zero.joined(piece, ranks, shape, dtype).reshape(shape)
    return tensors


def _fragment(
    models: RankFiles[ModelFile], name: str, size: int, dtype: DType, rank: int
) -> Tensor:
    piece = models[rank].fragments.get(name)
    if piece is None or (piece.shape, piece.dtype) != ((size,), dtype):
        raise DamagedError(models.files[rank], f"it lacks its {size:,} {dtype} values of {name}")
    return piece


DEEPSPEED = DeepSpeed()
