"""The learning-rate schedule in a run's params, in either layout."""

from weightferry.containers.documents import Document
from weightferry.dialects.cerebras.params import section
from weightferry.model.training import Schedule

_STYLES = {"cosinedecay": "cosine", "linear": "linear", "constant": "constant"}


def read(params: Document) -> Schedule | None:
    """One decay, perhaps after a warm-up in a line from zero. None for anything else."""
    phases = [
        {"scheduler": name, **each}
        for entry in section(params, "schedulers")
        for name, each in entry.items()
    ] or section(params, "optimizer").get("learning_rate")
    phases = phases if isinstance(phases, list) else [phases]
    if len(phases) == 1 and isinstance(phases[0], dict) and "schedulers" in phases[0]:
        return read({"schedulers": phases[0]["schedulers"]})  # a SequentialLR
    if not (0 < len(phases) < 3 and all(isinstance(phase, dict) for phase in phases)):
        return None
    *warmup, decay = phases
    styles = [_STYLES.get(str(p.get("scheduler")).lower().removesuffix("lr")) for p in phases]
    is_warmup = not warmup or (styles[0] == "linear" and not warmup[0].get("initial_learning_rate"))
    peak = decay.get("initial_learning_rate", decay.get("learning_rate"))
    if not (is_warmup and styles[-1] and peak and all("total_iters" in p for p in warmup)):
        return None
    steps = [int(phase.get("total_iters") or 0) for phase in phases]
    return Schedule(
        style=styles[-1],
        peak_lr=float(peak),
        min_lr=float(decay.get("end_learning_rate") or 0),
        warmup_steps=sum(steps[:-1]),
        decay_steps=sum(steps) if steps[-1] else None,
    )
