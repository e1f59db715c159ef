"""The fifth stage: a dialect names the tensors, a codec encodes them, a format lays them out."""

import shlex
from dataclasses import replace
from typing import NamedTuple

from weightferry import side_files
from weightferry.errors import RefusedError, UsageError
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.pipeline.fit import fit, with_heads_for
from weightferry.pipeline.input import Input
from weightferry.pipeline.target import Target
from weightferry.pipeline.training import with_training_state
from weightferry.pipeline.transform import dtype
from weightferry.pipeline.written import Written
from weightferry.plan import OutputFile, Plan
from weightferry.side_files.damage import require_whole
from weightferry.side_files.sidecar import Sidecar
from weightferry.state_dict import StateDict


class Planned(NamedTuple):
    """An output, ready to be delivered."""

    plan: Plan
    written: Written
    how_to_load: str


def to_state_dict(found: Input, target: Target, findings: Findings) -> Written:
    if found.known_model is None:
        return Written(_by_name(found, target, findings))
    original = with_heads_for(found.model, target, findings)
    model = fit(original, found.quantisation, target, findings, found.as_read)
    if model.architecture.latent_attention:
        from weightferry.pipeline.latent_norms import require_same_latents

        require_same_latents(found, target.format.dialect, findings)
    files = side_files.without_unused_code(model.files, model.hf_config, findings)
    named = replace(model, files=files)
    if target.scheme:
        from weightferry.pipeline.transform import quantise

        state = quantise.write(named, target.scheme, target.format.dialect, findings)
        return Written(state, model, original)
    state = target.format.dialect.write(named, findings)
    if found.quantisation and not target.dtype:
        _require_unchanged(found, model, state)
        state = found.quantisation.restore(state, findings)
    return Written(state, model, original)


def write(found: Input, target: Target, destination: str) -> Planned:
    findings, writer = found.findings, target.format
    if found.adapter:
        return _write_adapter(found, target, destination)
    written = with_training_state(found, target, to_state_dict)
    state, model, original = written
    findings.stop_if_refused()
    require_whole(model.files if model else state.files)
    for glob in findings.idle_drops():
        findings.warn(
            f"--drop {shlex.quote(glob)} left nothing out, since it drops only tensors that the "
            "model does not use. To remove a part of the model, also change its settings with "
            "--set."
        )
    output = writer.lay_out(state)
    if model and original and found.as_read:
        is_export = not found.as_read.has_hf_config
        writer.dialect.note_what_is_missing(model, is_export=is_export, findings=findings)
        if output.sidecar_path:
            record = Sidecar.of(replace(original, hf_config=model.hf_config), model.architecture)
            output.files.insert(-1, OutputFile(output.sidecar_path, record.to_bytes()))
    how_to_load = writer.how_to_load(state, model, destination, findings)
    return Planned(Plan(output.files, findings.checks), written, how_to_load)


def _by_name(found: Input, target: Target, findings: Findings) -> StateDict:
    if target.format.dialect.name != found.source.dialect.name:
        found.require_family(f"A move to {target.name}")
    needs_roles = {
        "--model": target.family,
        "--init-head": target.init_head,
        f"--dtype {target.scheme}": target.scheme,
    }
    for option in filter(needs_roles.get, needs_roles):
        found.require_family(option)
    state = found.source.state
    return dtype.cast_by_name(state, target.dtype, findings) if target.dtype else state


def _write_adapter(found: Input, target: Target, destination: str) -> Planned:
    adapter, findings = found.adapter, found.findings
    assert adapter
    if target.scheme:
        raise UsageError(
            f"{adapter.where} holds only an adapter, which cannot be {target.scheme.upper()}. To "
            f"merge it, convert its base model with --lora {shlex.quote(str(adapter.where))}."
        )
    state, output, how_to_load = target.format.lay_out_adapter(
        adapter, found.model, target.dtype, destination, findings
    )
    findings.stop_if_refused()
    if target.dtype:
        dtype.announce(adapter.tensors().values(), None, target.dtype, findings)
    return Planned(Plan(output.files, findings.checks), Written(state), how_to_load)


def _require_unchanged(found: Input, model: Model, state: StateDict) -> None:
    """The source's own codes and scales are kept only if they still stand for this model."""
    assert found.as_read
    assert found.quantisation
    types = {config.values.get("model_type") for config in state.configs.values()}
    if model.weights != found.as_read.weights or types != {model.family}:
        from weightferry.codecs import mxfp4

        again = "mxfp4" if types == {mxfp4.MODEL_TYPE} else "fp8"
        raise RefusedError(
            f"The source is {found.quantisation.title}, and its codes and scales can be kept only "
            "if nothing changes its weights or their names. Pass --dtype bfloat16, or "
            f"--dtype {again} to quantise the result."
        )
