"""The keys of a Megatron checkpoint that hold no weight."""

from weightferry.findings import OPTIMIZER_STATE, Entry, Kind


def entry_for(key: str) -> Entry | None:
    """What the report says of the key, or None for a weight."""
    if "._extra_state" in key:
        return Entry(Kind.BOOKKEEPING, "Transformer Engine's _extra_state")
    # Only the prefix tells, since the keys of optimizer state end in the names of weights.
    if key.startswith(("optimizer", "chained_", "opt_param_scheduler")):
        return OPTIMIZER_STATE
    if key.startswith(("rng_state", "rerun_state_machine")):
        return Entry(Kind.BOOKKEEPING, "random-number and rerun state")
    if key.endswith((".inv_freq", ".local_tokens_per_expert")):
        return Entry(Kind.BOOKKEEPING, "buffers that the model computes for itself")
    return None
