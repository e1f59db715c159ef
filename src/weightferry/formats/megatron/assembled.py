"""What every Megatron reader produces, and its way into the neutral model."""

from collections.abc import Sequence

from weightferry.errors import DamagedError
from weightferry.formats.megatron.names import EMBEDDING, HEAD, RULES, as_in_rules
from weightferry.model import Architecture, Findings, Weight
from weightferry.model.inventory import Inventory, without_wrappers
from weightferry.model.rules import Rule, read_weights
from weightferry.tensors import Tensor


def unwrapped(key: str) -> str:
    """Without the name parts that DDP, torch.compile or activation checkpointing add."""
    (plain,) = without_wrappers([key], key)
    return plain


class Assembled:
    """Whole tensors under the names of `names.RULES`, with the keys that they came from."""

    def __init__(self, where: object) -> None:
        self.where = where
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[str, str] = {}

    def add(self, name: str, tensor: Tensor, key: str) -> None:
        if name in self.tensors:
            raise DamagedError(self.where, f"{key} and {self.keys[name]} both hold {name}")
        self.tensors[name], self.keys[name] = tensor, key

    def vocabulary_rows(self) -> int:
        """No setting gives this reliably."""
        if EMBEDDING not in self.tensors or len(self.tensors[EMBEDDING].shape) != 2:
            raise DamagedError(
                self.where,
                f"it has no matrix {EMBEDDING}",
                "Only whole GPT-style models can be converted.",
            )
        return self.tensors[EMBEDDING].shape[0]

    def weights(
        self, architecture: Architecture, findings: Findings, rules: Sequence[Rule] = RULES
    ) -> dict[Weight, Tensor]:
        tensors, keys = self.tensors, self.keys
        if architecture.num_nextn_predict_layers:
            renamed = {name: as_in_rules(name, architecture) for name in tensors}
            tensors = {renamed[name]: tensor for name, tensor in tensors.items()}
            keys = {renamed[name]: key for name, key in keys.items()}
        inventory = Inventory(self.where, tensors, findings, keys)
        weights = read_weights(rules, inventory, architecture)
        if architecture.tie_word_embeddings:
            inventory.take_tied_head(HEAD, weights[Weight("embedding")])
        inventory.close()
        return weights
