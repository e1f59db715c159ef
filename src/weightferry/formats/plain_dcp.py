"""The weights in a torch.distributed.checkpoint folder that also holds a trainer's other state."""

from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.errors import some
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.tensors import Tensor

_OPTIMIZER = ("optimizer", "optim")
# The first parts of the keys under which trainers save what is not the model.
_TRAINING_STATE = frozenset(
    """optimizer optimizers optim sched scheduler lr_scheduler train_state dataloader extra_state
    rng_state""".split()  # noqa: SIM905
)
# Some scripts put all of their state under one more key, as PyTorch's tutorial does.
HOLDERS = ("app.", "state.")


def read_weights(checkpoint: DistributedCheckpoint, findings: Findings) -> dict[str, Tensor]:
    """Every tensor that is not known to be training state, under its key."""
    weights, others = dict[str, Tensor](), dict[str, None]()
    for key in checkpoint.keys:
        within_holder = key.partition(".")[2] if key.startswith(HOLDERS) else key
        first = within_holder.partition(".")[0]
        if first in _TRAINING_STATE or not checkpoint.is_tensor(key):
            others[first] = None
        else:
            weights[key] = checkpoint.tensor(key)
    if rest := [name for name in others if name not in _OPTIMIZER]:
        findings.leave_behind(f"training state: {some(rest)}")
    if len(rest) < len(others):
        findings.add(OPTIMIZER_STATE)
    return weights
