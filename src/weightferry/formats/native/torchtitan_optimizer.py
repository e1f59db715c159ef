"""torchtitan's optimizer state. The weights are their own masters, and no schedule is recorded."""

from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.dialects.native import names
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.trainers.optimizer.adam import Weights
from weightferry.formats.trainers.optimizer.dcp import DcpAdam
from weightferry.mapping.rules import unfuse
from weightferry.model import Architecture, Model
from weightferry.model.training import Slot
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor


class TorchtitanAdam(DcpAdam):
    def __init__(self, checkpoint: DistributedCheckpoint, weights: Weights) -> None:
        super().__init__(lambda: checkpoint, weights)

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        assert model
        saved = self.checked_tensors(findings)
        slots = {slot: StateDict() for slot in saved}
        for slot, moments in saved.items():
            for key, moment in moments.items():
                slots[slot].tensors.update(self._as_weights(key, moment, model.architecture))
        return slots

    def _as_weights(self, key: str, moment: Tensor, a: Architecture) -> dict[str, Tensor]:
        """The model saves a fused projection as its three parts, and the optimizer as one."""
        name, weights = names.plain(key), self.weights.tensors
        if name in names.HEADS and a.tie_word_embeddings:
            return {names.EMBEDDING: moment}
        if name in weights:
            return {name: moment}
        parts = [name.replace(".wqkv.", f".w{letter}.") for letter in "qkv"]
        if all(part in weights for part in parts):
            rows = [weights[part].shape[0] for part in parts]
            if moment.shape == (sum(rows), a.hidden_size):
                return dict(zip(parts, unfuse(moment, rows, a.num_key_value_heads), strict=True))
        raise RefusedError(
            f"{self.weights.folder}: the optimizer has state for {key}, which fits no weight."
        )
