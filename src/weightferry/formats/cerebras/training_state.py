"""What a Model Zoo run saves beside its weights: optimizer, schedulers, data loader and step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from weightferry.containers.documents import Document, parsing
from weightferry.dialects.cerebras import upgrading
from weightferry.dialects.cerebras.dialect import Cerebras
from weightferry.dialects.cerebras.releases import OLDEST, Release
from weightferry.errors import RefusedError, show
from weightferry.findings import Findings
from weightferry.formats.cerebras import mdl, param_groups
from weightferry.model import Model
from weightferry.model.training import Schedule, Slot, TrainingSettings
from weightferry.state_dict import SavedTraining, StateDict, cannot_keep_training
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import cast

_MOMENTS: tuple[Slot, ...] = "exp_avg", "exp_avg_sq"
_STYLES = {"cosinedecay": "cosine", "linear": "linear", "constant": "constant"}


@dataclass
class SavedRun(SavedTraining):
    """The optimizer numbers its parameters in the order of the model's state dict."""

    copied_by: ClassVar = Cerebras.name

    file: Location
    params: Document
    release: Release | None

    @cached_property
    def _state(self) -> dict[str, Any]:
        return mdl.read_state(self.file)

    def settings(self) -> TrainingSettings:
        state = self._state
        with parsing(self.file, "optimizer state"):
            groups = state["optimizer"]["param_groups"]
            group, step = groups[0], int(_number(state.get("global_step", 0)))
            loader = state.get("dataloader") or {}
            decays = [_number(each.get("weight_decay", 0)) for each in groups]
            others = {name: section for name, section in state.items() if name != mdl.MODEL}
            if not loader:  # later releases reject the empty one that 2.0 saves on a CPU
                others.pop("dataloader", None)
            if self.release == OLDEST and "lr_scheduler" in others:
                others["lr_scheduler"] = _scheduler_at(step, others["lr_scheduler"])
            return TrainingSettings(
                step=step,
                iteration=step,
                lr=_number(group["lr"]),
                betas=tuple(map(_number, group.get("betas") or (0, 0))),  # type: ignore[arg-type]
                eps=_number(eps) if not isinstance(eps := group.get("eps", 0), list | tuple) else 0,
                weight_decay=max(decays),
                decays_vectors=min(decays) > 0,
                batch_size=loader.get("dataset", {}).get("batch_size"),
                consumed_samples=loader.get("samples_streamed"),
                schedule=_schedule(self.params),
                native={
                    Cerebras.name: {
                        "sections": others,
                        "params": self.params,
                        "order": [name.removeprefix("model.") for name in state[mdl.MODEL]],
                        "release": self.release,
                        "names": [name for name, _ in self._parameters()],
                        "shapes": [tensor.shape for _, tensor in self._parameters()],
                    }
                },
            )

    def _parameters(self) -> list[tuple[str, Tensor]]:
        """A parameter with two names has its number under the first."""
        weights = {n: t for n, t in self._state[mdl.MODEL].items() if "_metric." not in n and t}
        tied = _setting(self.params, "model").get("share_embedding_weights", True)
        found: dict[str, tuple[str, Tensor]] = {}
        for name, tensor in weights.items():
            first = name.replace("transformer_decoder.norm.", "ln_f.")
            if tied:
                first = first.replace("lm_head.weight", "embedding_layer.word_embeddings.weight")
            found.setdefault(first, (name, tensor))
        return list(found.values())

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        with parsing(self.file, "optimizer state"):
            groups, states = (self._state["optimizer"][key] for key in ("param_groups", "state"))
            parameters = self._parameters()
            if (kind := _optimizer_name(self.params)) != "adamw":
                raise RefusedError(f"{self.file} has the state of {show(kind)}, and not of AdamW.")
            numbers = param_groups.numbers([name for name, _ in parameters], groups)
            if numbers is None or len(states) != len(parameters):
                raise RefusedError(
                    f"{self.file} numbers {len(states):,} of its {len(parameters):,} parameters in "
                    f"{len(groups)} groups, and does not record which is which."
                )
            if not groups[0].get("correct_bias", True):
                findings.warn(
                    "The run used Adam without bias correction. When it goes on from the output, "
                    "Adam will apply the correction."
                )
            slots = {slot: StateDict() for slot in _MOMENTS}
            for name, number in numbers.items():
                # The dialect reads the final norm under its second name.
                for key in {name, name.replace("ln_f.", "transformer_decoder.norm.")}:
                    for slot in _MOMENTS:
                        slots[slot].tensors[key] = states[number][slot]
            return slots


def _number(value: Any) -> float:
    if not isinstance(value, Tensor):
        return float(value)
    one = value.reshape((1,))
    one = cast(one, DType.float32) if one.dtype is DType.bfloat16 else one
    return float(one.read().view(one.dtype.name)[0])


def _scheduler_at(step: int, saved: dict[str, Any]) -> dict[str, Any]:
    """Release 1.9 could leave a scheduler's own count behind, and later releases go by it."""
    if _number(saved["last_epoch"]) == step:
        return saved
    scheduler = saved | {"last_epoch": step}
    if "_schedulers" in saved and "_milestones" in saved:
        starts = 0, *(int(_number(milestone)) for milestone in saved["_milestones"])
        scheduler["_schedulers"] = [
            phase | {"last_epoch": max(step - start, 0)}
            for start, phase in zip(starts, saved["_schedulers"], strict=True)
        ]
    return scheduler


def _setting(params: Document, name: str) -> Any:
    return (params["trainer"]["init"] if "trainer" in params else params).get(name) or {}


def _optimizer_name(params: Document) -> str:
    optimizer = _setting(params, "optimizer")
    return str(optimizer.get("optimizer_type") or next(iter(optimizer), "")).lower()


def _schedule(params: Document) -> Schedule | None:
    """One decay, perhaps after a warm-up in a line from zero. None for anything else."""
    phases = [
        {"scheduler": name, **each}
        for entry in _setting(params, "schedulers")
        for name, each in entry.items()
    ] or _setting(params, "optimizer").get("learning_rate")
    phases = phases if isinstance(phases, list) else [phases]
    if len(phases) == 1 and isinstance(phases[0], dict) and "schedulers" in phases[0]:
        return _schedule({"schedulers": phases[0]["schedulers"]})  # a SequentialLR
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


def changes_decay(settings: TrainingSettings, release: Release) -> bool:
    """Whether the release differs from the run's own on the decay of RMS norms."""
    saved, first = settings.native[Cerebras.name], param_groups.RMS_NORMS_EXEMPT
    model = _setting(saved["params"], "model")
    has_rms_norms = model.get("use_rms_norm") or str(model.get("norm_type")).lower() == "rmsnorm"
    has_groups = len(saved["sections"]["optimizer"]["param_groups"]) > 1
    crosses = ((saved["release"] or OLDEST) >= first) != (release >= first)
    return bool(has_rms_norms and has_groups and crosses)


def to_write(
    settings: TrainingSettings, state: StateDict, written: Document, release: Release
) -> tuple[mdl.Run, Document]:
    """What to save beside the weights, and the params."""
    if (saved := settings.native.get(Cerebras.name)) is None:
        raise cannot_keep_training("Cerebras takes optimizer state only from a Cerebras run.")
    upgrading.require_possible(saved["params"], release)
    if "schedulers" in saved["sections"] and release < (2, 3):
        raise cannot_keep_training(
            f"The run saved its schedulers in a form that {release} ignores."
        )
    if sorted(saved["shapes"]) != sorted(tensor.shape for tensor in state.tensors.values()):
        raise cannot_keep_training(
            "The output stores the weights in another way than the run's optimizer."
        )
    sections, optimizer = saved["sections"], saved["sections"]["optimizer"]
    if changes_decay(settings, release):
        groups = param_groups.regrouped(saved["names"], optimizer["param_groups"], release)
        if groups is None:
            raise cannot_keep_training(
                f"{release} puts the RMS norms into another of the optimizer's groups than the run "
                "did, and the run does not record which parameters its groups have."
            )
        sections = sections | {"optimizer": optimizer | {"param_groups": groups}}
    run = mdl.Run(sections, saved["order"])
    return run, upgrading.upgraded(saved["params"], written, release)
