"""The files of one step of DeepSpeed ZeRO."""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from weightferry.containers.documents import parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.formats.trainers import rank_files, zero
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.storage import Location, read_each
from weightferry.tensors import Shape, Tensor, concat

_MODEL_OF_RANK = re.compile(r"zero_pp_rank_(\d{1,9})_mp_rank_\d+_model_states\.pt")
_OPTIMIZER = re.compile(r"((?:bf16_)?)zero_pp_rank_(\d{1,9})_mp_rank_\d+_optim_states\.pt")
# The files of tensor parallelism, of a pipeline's layers, and of experts.
_MODEL_PARALLEL = re.compile(r".*mp_rank_(?!00_)\d+_\w+_states\.pt|(layer|expp_rank)_\d+.*\.pt")


class ModelFile(NamedTuple):
    """What a model file holds."""

    module: dict[str, Tensor]  # at stage 3 the parameters in it are empty
    trained: list[zero.Shapes]
    frozen: zero.Shapes
    fragments: dict[str, Tensor]  # this rank's pieces of the frozen parameters
    shared: dict[str, str]  # for each further name of a parameter, the name that it is stored under
    progress: dict[str, int]  # DeepSpeed's counts of steps and samples


class ZeroStep:
    """Each file is opened when something is first asked of it."""

    def __init__(self, folder: Location, mp_rank: int | None = None) -> None:
        """`mp_rank` is for a caller that knows how model-parallel ranks divide the model."""
        self.folder, listed = folder, folder.names()
        self._mp_rank = f"mp_rank_{mp_rank or 0:02}"
        self._read_model = partial(_read_model, may_be_a_part=mp_rank is not None)
        names = [name for name in listed if f"{self._mp_rank}_" in name]
        self._models = {int(match[1]) for match in map(_MODEL_OF_RANK.fullmatch, names) if match}
        self._optimizers = [match for match in map(_OPTIMIZER.fullmatch, names) if match]
        unjoined = listed if mp_rank is None else []
        self.model_parallel = next(filter(_MODEL_PARALLEL.fullmatch, unjoined), None)
        self.is_stage_3, self.has_optimizer = bool(self._models), bool(self._optimizers)

    @cached_property
    def model(self) -> ModelFile:
        """That of the first rank, which alone lists the shared parameters."""
        if self.model_parallel:
            raise _model_parallel(self.folder / self.model_parallel)
        if self.is_stage_3:
            return self.models[0]
        return self._read_model(TorchFile.open(self.folder / f"{self._mp_rank}_model_states.pt"))

    @cached_property
    def models(self) -> RankFiles[ModelFile]:
        """At stage 3 each rank has a model file."""
        name_of = f"zero_pp_rank_{{}}_{self._mp_rank}_model_states.pt".format
        count = len(self.optimizer_files)
        files = rank_files.of_every_rank(self.folder, name_of, count, self._models)
        return RankFiles(files, self._read_model)

    @cached_property
    def optimizer_files(self) -> list[TorchFile]:
        """In the order of the ranks' numbers."""
        prefix, count = "", max(self._models, default=0) + 1
        if self._optimizers:
            prefix, file = self._optimizers[0][1], self.folder / self._optimizers[0][0]
            with parsing(file, "ZeRO optimizer file"):
                counts = TorchFile.open(file).content["optimizer_state_dict"]["partition_count"]
                count = int(max(counts) if isinstance(counts, list) else counts)
        name_of = f"{prefix}zero_pp_rank_{{}}_{self._mp_rank}_optim_states.pt".format
        present = {int(match[2]) for match in self._optimizers}
        files = rank_files.of_every_rank(self.folder, name_of, count, present)
        return list(read_each(TorchFile.open, files))

    @property
    def shapes(self) -> zero.Shapes:
        """Of the parameters that were trained."""
        return {name: shape for group in self.model.trained for name, shape in group.items()}

    def masters(self) -> dict[str, Tensor]:
        """The float32 master weights, each of them flat."""
        return self.cut([_masters_in(file) for file in self.optimizer_files])

    def cut(self, partitions: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        """The flat parameters in each rank's partitions of the masters, or of a moment."""
        groups = self.model.trained
        with parsing(self.folder, "set of ZeRO partitions"):
            kinds = {(len(tensor.shape), tensor.dtype) for rank in partitions for tensor in rank}
            if not all(partitions) or len(kinds) != 1 or min(kinds)[0] != 1:
                raise ValueError("they are not all flat, and of one type")
            if self.is_stage_3:
                return zero.from_shares([concat(rank) for rank in partitions], self.shapes)
            if any(len(rank) != len(groups) for rank in partitions):
                raise ValueError("the model file and an optimizer file have different groups")
            state = self.optimizer_files[0].content["optimizer_state_dict"]
            gaps, flat = state.get("param_alignment_paddings"), dict[str, Tensor]()
            for number, shapes in enumerate(groups):
                pieces = [rank[number] for rank in partitions]
                flat |= zero.from_flat_group(pieces, shapes, gaps[number] if gaps else None)
            return flat


def _masters_in(file: TorchFile) -> list[Tensor]:
    with parsing(file.file, "ZeRO optimizer file"):
        state = file.content["optimizer_state_dict"]
        flat = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
        return [file.tensor(value, "a group of master weights") for value in flat]


def _model_parallel(file: Location) -> RefusedError:
    return RefusedError(
        f"{file} is of a run with DeepSpeed's tensor, pipeline or expert parallelism, and does not "
        "say how that divided the model. Have DeepSpeed save the whole model, and convert that."
    )


def _read_model(file: TorchFile, *, may_be_a_part: bool) -> ModelFile:
    def tensors(state: Any) -> dict[str, Tensor]:
        entries = ((n, value) for n, value in file.entries(state) if value is not None)
        return {name: file.tensor(value, name, lazily=True) for name, value in entries}

    with parsing(file.file, "DeepSpeed model file"):
        content = file.content
        has_experts = any("autoep" in str(key) and content[key] for key in content)
        if has_experts or (content.get("mp_world_size", 1) != 1 and not may_be_a_part):
            raise _model_parallel(file.file)
        groups = content.get("param_shapes") or []
        return ModelFile(
            tensors(content["module"] or {}),  # a pipeline has it in the files of its layers
            [_shapes(group) for group in groups],
            _shapes(content.get("frozen_param_shapes") or {}),
            tensors(content.get("frozen_param_fragments") or {}),
            {str(name): str(to) for name, to in dict(content.get("shared_params") or {}).items()},
            {
                key: int(content[key])
                for key in ("global_steps", "global_samples")
                if key in content
            },
        )


def _shapes(group: dict[str, Shape]) -> zero.Shapes:
    for name, shape in group.items():
        is_shape = len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
        if not isinstance(name, str) or not is_shape or prod(shape) >= 2**62:
            raise ValueError("the name or the shape of a parameter is malformed")
    return {name: tuple(shape) for name, shape in group.items()}
