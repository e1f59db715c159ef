"""What a Model Zoo run saves beside its weights: optimizer, schedulers, data loader and step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from weightferry.containers.documents import Document, parsing
from weightferry.dialects.cerebras import schedule, upgrading
from weightferry.dialects.cerebras.dialect import Cerebras
from weightferry.dialects.cerebras.params import section
from weightferry.dialects.cerebras.releases import OLDEST, Release
from weightferry.errors import RefusedError, show
from weightferry.findings import Findings
from weightferry.formats import scalars
from weightferry.formats.cerebras import mdl, param_groups
from weightferry.model import Model
from weightferry.model.training import MOMENTS, Slot, TrainingSettings
from weightferry.state_dict import ConfigFile, SavedTraining, StateDict, cannot_keep_training
from weightferry.storage import Location
from weightferry.tensors import Tensor


@dataclass
class SavedRun(SavedTraining):
    """The optimizer numbers its parameters in the order of the model's state dict."""

    copied_by: ClassVar = Cerebras.name

    file: Location
    params_files: list[ConfigFile]  # beside the checkpoint; or else the params inside it
    release: Release | None

    @cached_property
    def _params(self) -> Document:
        """Files that agree on the model may still differ in its optimizer, schedule or data."""
        first, *others = self.params_files
        if other := next((file for file in others if file.values != first.values), None):
            raise RefusedError(
                f"{first.where} and {other.where} describe different runs of this model. Name the "
                "params of this checkpoint with --config."
            )
        return first.values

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
            first_beta, second_beta, *_ = map(_number, group.get("betas") or (0, 0))
            eps = group.get("eps", 0)  # Adafactor has a pair
            return TrainingSettings(
                step=step,
                iteration=step,
                lr=_number(group["lr"]),
                betas=(first_beta, second_beta),
                eps=0 if isinstance(eps, list | tuple) else _number(eps),
                weight_decay=max(decays),
                decays_vectors=min(decays) > 0,
                batch_size=loader.get("dataset", {}).get("batch_size"),
                consumed_samples=loader.get("samples_streamed"),
                schedule=schedule.read(self._params),
                native={Cerebras.name: self._for_another_release(step)},
            )

    def _for_another_release(self, step: int) -> dict[str, Any]:
        """All that `to_write` needs to copy the run."""
        sections = {name: saved for name, saved in self._state.items() if name != mdl.MODEL}
        if not sections.get("dataloader"):  # later releases reject the empty one of 2.0 on a CPU
            sections.pop("dataloader", None)
        if self.release == OLDEST and "lr_scheduler" in sections:
            sections["lr_scheduler"] = _scheduler_at(step, sections["lr_scheduler"])
        parameters = self._parameters()
        return {
            "sections": sections,
            "params": self._params,
            "order": [name.removeprefix("model.") for name in self._state[mdl.MODEL]],
            "release": self.release,
            "names": list(parameters),
            "shapes": [tensor.shape for tensor in parameters.values()],
        }

    def _parameters(self) -> dict[str, Tensor]:
        """A parameter with two names has its number under the first."""
        weights = {n: t for n, t in self._state[mdl.MODEL].items() if "_metric." not in n and t}
        tied = section(self._params, "model").get("share_embedding_weights", True)
        found: dict[str, tuple[str, Tensor]] = {}
        for name, tensor in weights.items():
            first = name.replace("transformer_decoder.norm.", "ln_f.")
            if tied:
                first = first.replace("lm_head.weight", "embedding_layer.word_embeddings.weight")
            found.setdefault(first, (name, tensor))
        return dict(found.values())

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        with parsing(self.file, "optimizer state"):
            groups, states = (self._state["optimizer"][key] for key in ("param_groups", "state"))
            parameters = self._parameters()
            if (kind := _optimizer_name(self._params)) != "adamw":
                raise RefusedError(f"{self.file} has the state of {show(kind)}, and not of AdamW.")
            numbers = param_groups.numbers(list(parameters), groups)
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
            slots = {slot: StateDict() for slot in MOMENTS}
            for name, number in numbers.items():
                # The dialect reads the final norm under its second name.
                for key in {name, name.replace("ln_f.", "transformer_decoder.norm.")}:
                    for slot in MOMENTS:
                        slots[slot].tensors[key] = states[number][slot]
            return slots


def _number(value: Any) -> float:
    return scalars.item(value) if isinstance(value, Tensor) else float(value)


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


def _optimizer_name(params: Document) -> str:
    optimizer = section(params, "optimizer")
    return str(optimizer.get("optimizer_type") or next(iter(optimizer), "")).lower()


def changes_decay(settings: TrainingSettings, release: Release) -> bool:
    """Whether the release differs from the run's own on the decay of RMS norms."""
    saved, first = settings.native[Cerebras.name], param_groups.RMS_NORMS_EXEMPT
    model = section(saved["params"], "model")
    has_rms_norms = model.get("use_rms_norm") or str(model.get("norm_type")).lower() == "rmsnorm"
    has_groups = len(saved["sections"]["optimizer"]["param_groups"]) > 1
    crosses = ((saved["release"] or OLDEST) >= first) != (release >= first)
    return bool(has_rms_norms and has_groups and crosses)


def to_write(
    settings: TrainingSettings, state: StateDict, written: Document, release: Release
) -> tuple[mdl.Run, Document]:
    """What to save beside the weights, and the params."""
    saved = settings.native[Cerebras.name]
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
    with parsing("The run's params", "params file"):
        # YAML reads a value such as 2024-05-01 as a date, which is written again as text.
        return run, msgspec.to_builtins(upgrading.upgraded(saved["params"], written, release))
