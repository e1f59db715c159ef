"""torchtitan's optimizer state, which has each parameter's moments and settings under its name."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.containers.documents import parsing
from weightferry.dialects.native import names
from weightferry.errors import RefusedError, show, some
from weightferry.findings import Findings
from weightferry.mapping.rules import unfuse
from weightferry.model import Model
from weightferry.model.training import Slot, TrainingSettings
from weightferry.state_dict import SavedTraining, StateDict
from weightferry.tensors import Tensor
from weightferry.tensors.arithmetic import to_floats
from weightferry.tensors.dtypes import FLOATS

STATE = "optimizer.state."
_GROUPS = "optimizer.param_groups."
_MOMENTS: tuple[Slot, ...] = "exp_avg", "exp_avg_sq"
_FUSED = "wqkv.weight"


@dataclass(frozen=True)
class TorchtitanOptimizer(SavedTraining):
    """The weights are their own masters. The schedule and the batch size are not recorded."""

    checkpoint: DistributedCheckpoint
    weights: StateDict

    def settings(self) -> TrainingSettings:
        parameters = self._parameters()
        with parsing(self.weights.where, "optimizer state"):
            for option in ("amsgrad", "maximize"):
                if self._shared(option):
                    raise self._refusal(f"has {option} set, which other frameworks lack")
            decays = self._of_each("weight_decay")
            if any(decays.values()) and self._shared("decoupled_weight_decay") is False:
                raise self._refusal("is Adam with weight decay in the gradient, and not AdamW")
            of_matrices, of_vectors = (
                {decay for name, decay in decays.items() if name.endswith("norm.weight") == is_norm}
                for is_norm in (False, True)
            )
            if len(of_matrices) != 1 or of_vectors not in (set(), of_matrices, {0}):
                raise self._refusal("has a weight decay that differs between parameters")
            step = self._number(f"{STATE}{parameters[0]}.step")
            first, second = self._shared("betas")
            has_count = "train_state.step" in self.checkpoint.keys
            return TrainingSettings(
                step=int(step),
                iteration=int(self._number("train_state.step") if has_count else step),
                lr=float(self._shared("lr")),
                betas=(float(first), float(second)),
                eps=float(self._shared("eps")),
                weight_decay=float(*of_matrices),
                decays_vectors=of_vectors == of_matrices,
            )

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        assert model
        slots = {slot: StateDict() for slot in _MOMENTS}
        for parameter in self._parameters():
            for slot, state in slots.items():
                moment = self.checkpoint.tensor(f"{STATE}{parameter}.{slot}")
                state.tensors.update(self._as_weights(names.plain(parameter), moment, model))
        return slots

    def _as_weights(self, name: str, moment: Tensor, model: Model) -> dict[str, Tensor]:
        """The model saves a fused projection as its three parts, and the optimizer as one."""
        a, weights = model.architecture, self.weights.tensors
        if name in names.HEADS and a.tie_word_embeddings:
            return {names.EMBEDDING: moment}
        if name in weights:
            return {name: moment}
        parts = [name.replace(_FUSED, f"w{letter}.weight") for letter in "qkv"]
        if all(part in weights for part in parts):
            rows = [weights[part].shape[0] for part in parts]
            if moment.shape == (sum(rows), a.hidden_size):
                return dict(zip(parts, unfuse(moment, rows, a.num_key_value_heads), strict=True))
        raise self._refusal(f"has state for {name}, which fits no weight")

    def _parameters(self) -> list[str]:
        """Those that have state, under their keys."""
        kinds = defaultdict(set)
        for key in self.checkpoint.keys:
            if key.startswith(STATE):
                parameter, _, kind = key.removeprefix(STATE).rpartition(".")
                kinds[parameter].add(kind)
        for parameter, held in kinds.items():
            if held != {*_MOMENTS, "step"}:
                raise self._refusal(f"is not AdamW: it keeps {some(sorted(held))} for {parameter}")
        return list(kinds)

    def _of_each(self, setting: str) -> dict[str, Any]:
        return {
            key.removeprefix(_GROUPS).removesuffix(f".{setting}"): self._number(key)
            for key in self.checkpoint.keys
            if key.startswith(_GROUPS) and key.endswith(f".{setting}")
        }

    def _shared(self, setting: str) -> Any:
        """A setting that every parameter must have alike, or None if it is not recorded."""
        first, *others = self._of_each(setting).values() or [None]
        if unlike := [value for value in others if value != first]:
            values = f"{show(first)} and {show(unlike[0])}"
            raise self._refusal(f"has a {setting} that differs between parameters ({values})")
        return first

    def _number(self, key: str) -> Any:
        """A fused optimizer keeps some of its numbers in tensors."""
        if not self.checkpoint.is_tensor(key):
            return self.checkpoint.object(key)
        tensor = self.checkpoint.tensor(key).reshape((1,))
        if tensor.dtype in FLOATS:
            return to_floats(tensor.read(), tensor.dtype).item()
        return tensor.read().item()

    def _refusal(self, problem: str) -> RefusedError:
        return RefusedError(f"The optimizer in {self.weights.where} {problem}.")
