"""The third stage: the changes to the model that the user has asked for.

`heads` and `dtype` depend on the target too, so `fit` applies those.
"""

from dataclasses import replace

from weightferry.errors import UsageError, some, suggestion
from weightferry.findings import Findings
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.model import Model
from weightferry.model.architecture import TYPES
from weightferry.model.blocks.towers import NO_TOWERS
from weightferry.model.edits import with_architecture
from weightferry.options import several
from weightferry.pipeline.input import Input
from weightferry.side_files.tokenizer import SPECIAL_IDS

_NEED_A_FAMILY = ("base", "lora", "vocab_size", "text_only", "undo")


def transform(found: Input) -> Input:
    request, findings = found.request, found.findings
    if found.known_model is None:
        return _by_name(found)
    model = found.model
    if request.lora:
        from weightferry.pipeline.transform import lora

        model = lora.merged(found, request.lora)
    if request.options.get("text_only"):
        model = without_tower(model, findings)
    if undo := several(request.options.get("undo")):
        from weightferry.proof import slips

        model = slips.undo(model, undo, findings)
    return found.with_model(_with_plain_keys(model, request.corrections))


def without_tower(model: Model, findings: Findings) -> Model:
    if not model.architecture.has_tower:
        return model
    findings.leave_behind("the vision tower and its processor files")
    text = with_architecture(model, model.architecture.replace(**NO_TOWERS), Findings())
    files = {name: file for name, file in model.files.items() if "processor_config" not in name}
    return replace(text, files=files)


def _by_name(found: Input) -> Input:
    """For a source without a family, `--drop` takes out tensors and `--set` changes keys."""
    for name in _NEED_A_FAMILY:
        if found.request.options.get(name):
            found.require_family(f"--{name.replace('_', '-')}")
    state, findings, changes = found.source.state, found.findings, found.request.corrections.values
    if dropped := [name for name in state.tensors if findings.drops(name)]:
        findings.leave_behind(f"dropped tensors: {some(dropped)}")
    keys = {*SPECIAL_IDS, *(key for file in state.configs.values() for key in file.values)}
    for key in changes.keys() - keys:
        raise _no_such_setting(key, keys)
    state = replace(
        state,
        tensors={name: t for name, t in state.tensors.items() if not findings.drops(name)},
        configs={kind: f._replace(values=f.values | changes) for kind, f in state.configs.items()},
    )
    return replace(found, source=replace(found.source, state=state))


def _with_plain_keys(model: Model, corrections: Corrections) -> Model:
    """Apply what `--set` says of config keys outside the architecture, such as token ids."""
    plain = {*SPECIAL_IDS, *model.hf_config}
    for key, value in corrections.unknown().items():
        from weightferry.dialects.hf.config import architecture_keys

        if key in TYPES:  # its value is not of the feature's type, and this says how
            TypedConfig({}, "--set").typed(key, value, TYPES[key])
        if key in architecture_keys(model.hf_config):
            raise UsageError(
                f"--set {key} is a key of Hugging Face's config, and the source is in another "
                "format. Set a name that `weightferry inspect` shows, "
                "or choose a family with --model."
            )
        if key not in plain:
            raise _no_such_setting(key, {*corrections.known, *TYPES, *plain})
    changes = {key: value for key, value in corrections.values.items() if key in plain}
    return replace(model, hf_config=model.hf_config | changes)


def _no_such_setting(key: str, known: set[str]) -> UsageError:
    return UsageError(
        f"--set {key} names no setting of this source.{suggestion(key, known)} "
        "`weightferry inspect` lists them."
    )
