"""What to say of the float32 masters in the state of Megatron's optimizer, which we do not read."""

from weightferry.dialects.interface import ReadOptions
from weightferry.findings import Findings


def note_if_unread(options: ReadOptions, findings: Findings) -> None:
    """Call this once the reader has listed what it leaves behind."""
    if options.wants_masters and "optimizer state" in findings.left_behind:
        findings.note(
            "Took the weights that the model ran with. The optimizer's state may have float32 "
            "masters of them, but weightferry does not read those from Megatron's optimizer."
        )
