"""DeepSpeed ZeRO: a model file with the parameters' shapes, and each rank's optimizer file.

The optimizer files hold the float32 master weights. At stages 1 and 2 the model file also has the
weights that the model ran with. At stage 3 those are only the masters, rounded.
"""

import re
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar, NamedTuple

from weightferry.containers.documents import parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.formats.hf.format import HUGGING_FACE
from weightferry.formats.interface import Source
from weightferry.formats.trainers import rank_files, zero
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.storage import Location, read_each
from weightferry.tensors import DType, Shape, Tensor, concat
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_MODEL_OF_RANK = re.compile(r"zero_pp_rank_(\d{1,9})_mp_rank_00_model_states\.pt")
_OPTIMIZER = re.compile(r"((?:bf16_)?)zero_pp_rank_(\d{1,9})_mp_rank_00_optim_states\.pt")
# The files of tensor parallelism, of a pipeline's layers, and of experts.
_MODEL_PARALLEL = re.compile(r".*mp_rank_(?!00_)\d+_\w+_states\.pt|(layer|expp_rank)_\d+.*\.pt")

_TOOK_MASTERS = "Took the optimizer's float32 master weights, not the rounded ones that ran."
_HAS_MASTERS = "--dtype float32 takes the optimizer's master weights."


class _Model(NamedTuple):
    """What a model file holds."""

    module: dict[str, Tensor]  # at stage 3 the parameters in it are empty
    trained: list[zero.Shapes]
    frozen: zero.Shapes
    fragments: dict[str, Tensor]  # this rank's pieces of the frozen parameters
    shared: dict[str, str]  # for each further name of a parameter, the name that it is stored under
    ranks: int


class _Partition(NamedTuple):
    """What an optimizer file holds of the master weights."""

    groups: list[Tensor]
    ranks: int
    gaps: list[list[int]] | None


@dataclass(frozen=True, kw_only=True)
class DeepSpeed(TrainerFormat):
    name: ClassVar = "deepspeed"
    container: ClassVar = "a file for each rank"

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        """`location` may be a step of Trainer, with the whole model beside DeepSpeed's folder."""
        if not location.is_dir() or not (step := runs.deepspeed_step(location)):
            return super().read(location, options, findings)
        names = step.names()
        has_masters = _has_optimizer(names) and not any(map(_MODEL_PARALLEL.fullmatch, names))
        if options.wants_masters and has_masters:
            return super().read(step, options, findings)
        _note_run_weights(findings, has_masters=has_masters)
        return HUGGING_FACE.read(location, options, findings)

    def read_without_weights(self, location: Location, findings: Findings) -> Source | None:
        return HUGGING_FACE.read_without_weights(location, findings)

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        names = folder.names()
        if other := next(filter(_MODEL_PARALLEL.fullmatch, names), None):
            raise _model_parallel(folder / other)
        if has_masters := _has_optimizer(names):
            findings.leave_behind("training state: optimizer")
        takes_masters = options.wants_masters and has_masters
        if any(map(_MODEL_OF_RANK.fullmatch, names)):
            tensors = _stage_3(folder, takes_masters=takes_masters)
        else:
            tensors = _stage_1_or_2(folder, takes_masters=takes_masters)
        if takes_masters:
            findings.note(_TOOK_MASTERS)
        else:
            _note_run_weights(findings, has_masters=has_masters)
        return Joined(tensors, folder)


def _has_optimizer(names: list[str]) -> bool:
    return any(map(_OPTIMIZER.fullmatch, names))


def _note_run_weights(findings: Findings, *, has_masters: bool) -> None:
    masters = _HAS_MASTERS if has_masters else "The step has no master weights that can be read."
    findings.note(f"Took the weights that the model ran with. {masters}")


def _model_parallel(file: Location) -> RefusedError:
    return RefusedError(
        f"{file} is of a run with DeepSpeed's tensor, pipeline or expert parallelism, and does not "
        "say how that divided the model. Have DeepSpeed save the whole model, and convert that."
    )


def _stage_1_or_2(folder: Location, *, takes_masters: bool) -> dict[str, Tensor]:
    model = _read_model(TorchFile.open(folder / _WHOLE_MODEL))
    if not takes_masters:
        return _with_shared(model.module, model)
    partitions, masters = _partitions(folder, model), {}
    with parsing(folder, "set of master weights"):
        if any(len(partition.groups) != len(model.trained) for partition in partitions):
            raise ValueError("the model file and an optimizer file have different groups")
        gaps = partitions[0].gaps
        for number, shapes in enumerate(model.trained):
            pieces = [partition.groups[number] for partition in partitions]
            flat = zero.from_flat_group(pieces, shapes, gaps[number] if gaps else None)
            masters |= {name: flat[name].reshape(shape) for name, shape in shapes.items()}
    return _with_shared(model.module | masters, model)


def _stage_3(folder: Location, *, takes_masters: bool) -> dict[str, Tensor]:
    name_of = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
    present = {int(match[1]) for match in map(_MODEL_OF_RANK.fullmatch, folder.names()) if match}
    model = _read_model(TorchFile.open(folder / name_of(min(present))))
    partitions = _partitions(folder, model)
    count = len(partitions)
    models = RankFiles(rank_files.of_every_rank(folder, name_of, count, present), _read_model)
    model, tensors = models[0], {}  # only the first rank lists the shared parameters

    shapes = {name: shape for group in model.trained for name, shape in group.items()}
    with parsing(folder, "set of master weights"):
        masters = zero.from_shares([concat(each.groups) for each in partitions], shapes)
        for name, shape in shapes.items():
            ran_as = DType.float32 if takes_masters else model.module[name].dtype
            if ran_as not in FLOATS:
                raise ValueError(f"{name} ran as {ran_as}")
            tensors[name] = cast(masters[name], ran_as).reshape(shape)
        for name, shape in model.frozen.items():
            dtype = model.fragments[name].dtype
            piece = partial(_fragment, models, name, zero.share_of(shape, count), dtype)
            tensors[name] = zero.joined(piece, count, shape, dtype).reshape(shape)

    whole = _with_shared(model.module | tensors, model)  # buffers are whole in the module
    for name, tensor in whole.items():
        if tensor.shape == (0,) and name not in tensors:
            raise DamagedError(
                folder,
                f"it has no values for {name}, which was frozen or not given to the optimizer",
                "Save it with a current DeepSpeed, and with its frozen parameters.",
            )
    return whole


def _fragment(models: RankFiles[_Model], name: str, size: int, dtype: DType, rank: int) -> Tensor:
    piece = models[rank].fragments.get(name)
    if piece is None or (piece.shape, piece.dtype) != ((size,), dtype):
        raise DamagedError(models.files[rank], f"it lacks its {size:,} {dtype} values of {name}")
    return piece


def _with_shared(tensors: dict[str, Tensor], model: _Model) -> dict[str, Tensor]:
    return tensors | {name: tensors[to] for name, to in model.shared.items() if to in tensors}


def _read_model(file: TorchFile) -> _Model:
    def tensors(state: Any) -> dict[str, Tensor]:
        entries = ((n, value) for n, value in file.entries(state) if value is not None)
        return {name: file.tensor(value, name, lazily=True) for name, value in entries}

    with parsing(file.file, "DeepSpeed model file"):
        content = file.content
        has_experts = any("autoep" in str(key) and content[key] for key in content)
        if has_experts or content.get("mp_world_size", 1) != 1:
            raise _model_parallel(file.file)
        groups = content.get("param_shapes") or []
        return _Model(
            tensors(content["module"]),
            [_shapes(group) for group in groups],
            _shapes(content.get("frozen_param_shapes") or {}),
            tensors(content.get("frozen_param_fragments") or {}),
            {str(name): str(to) for name, to in dict(content.get("shared_params") or {}).items()},
            int(content.get("dp_world_size", 1)),
        )


def _shapes(group: dict[str, Shape]) -> zero.Shapes:
    for name, shape in group.items():
        is_shape = len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
        if not isinstance(name, str) or not is_shape or prod(shape) >= 2**62:
            raise ValueError("the name or the shape of a parameter is malformed")
    return {name: tuple(shape) for name, shape in group.items()}


def _partitions(folder: Location, model: _Model) -> list[_Partition]:
    """Each rank's master weights, in the order of the ranks' numbers."""
    matches = [match for match in map(_OPTIMIZER.fullmatch, folder.names()) if match]
    prefix = matches[0][1] if matches else ""
    count = _read_partition(folder / matches[0][0]).ranks if matches else model.ranks
    name_of = f"{prefix}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt".format
    files = rank_files.of_every_rank(folder, name_of, count, {int(m[2]) for m in matches})
    return list(read_each(_read_partition, files))


def _read_partition(location: Location) -> _Partition:
    file = TorchFile.open(location)
    with parsing(location, "ZeRO optimizer file"):
        state = file.content["optimizer_state_dict"]
        flat = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
        groups = [file.tensor(value, "a group of master weights") for value in flat]
        if not groups or any(len(g.shape) != 1 or g.dtype is not groups[0].dtype for g in groups):
            raise ValueError("its master weights are not flat, or not of one type")
        count = state["partition_count"]
        ranks = max(count) if isinstance(count, list) else count
        return _Partition(groups, int(ranks), state.get("param_alignment_paddings"))


DEEPSPEED = DeepSpeed()
