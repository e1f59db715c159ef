"""`convert_config`: a model's settings alone, as `convert` would write them beside the weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from posixpath import basename
from typing import Any

import msgspec

from weightferry import formats
from weightferry.api import accepting, fitting, heads
from weightferry.api.options import settings_in
from weightferry.errors import UsageError, suggestion
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.model import Findings, Model
from weightferry.model.architecture import FEATURES
from weightferry.model.restating import folded_scales
from weightferry.model.stated import Corrections
from weightferry.model.weights import shapes
from weightferry.storage import Address, Location, locate
from weightferry.tensors import DType, Tensor, Zeros
from weightferry.tensors.in_memory import InMemory


class Config(msgspec.Struct, frozen=True, kw_only=True):
    format: str
    name: str  # that the file has in a checkpoint
    text: str
    notes: list[str]
    left_behind: list[str]


def convert_config(
    source: Address,
    to: str = "hf",
    *,
    source_format: str | None = None,
    model: str | None = None,
    accept: Collection[str] = (),
    set: Mapping[str, Any] | None = None,
) -> Config:
    """Convert a `config.json`, a params YAML, a `run_config.yaml` or a `model.yaml`."""
    file, corrections = locate(source), Corrections(set or {})
    findings = Findings(accept=settings_in(accept))
    if not file.is_file():
        raise UsageError(f"{file} is a folder. Name the config file itself.")
    reader = formats.named(source_format or _format_of(file)).load()
    described = reader.read_config(file, ReadOptions(corrections=corrections), findings)
    accepting.reject_unknown(findings)
    for key in corrections.unknown():
        raise UsageError(
            f"--set {key} names no setting.{suggestion(key, {*corrections.known, *FEATURES})}"
        )

    # Rank files keep their settings inside, and a run_config.yaml describes the same model.
    target = formats.named(to).name
    writer = formats.named("megatron" if target.startswith("megatron") else target).load()
    options = WriteOptions(model=model if "model" in writer.write_options else None)
    blank, options = heads.adjust(_blank(described), target, options, Findings(), init_head=False)
    if target != "hf":  # a config has no head to lack
        blank, _ = heads.adjust(blank, target, options, Findings(), init_head=True)
    fitted = fitting.fit_to(writer, target, blank, options, None, findings)
    output = writer.lay_out(fitted, options, "", findings)
    written = next(f for f in output.files if basename(f.name) == writer.config_name)
    content = written.extents[0].content
    assert isinstance(content, bytes)
    return Config(
        format=target,
        name=writer.config_name,
        text=content.decode(),
        notes=[note for note in findings.notes if note.startswith("Accepted")]
        + _caveats(blank, fitted),
        left_behind=findings.left_behind,
    )


def _format_of(file: Location) -> str:
    names = {"run_config.yaml": "megatron", "model.yaml": "nemo", "model_config.yaml": "nemo"}
    return "hf" if file.name.lower().endswith(".json") else names.get(file.name, "cerebras")


def _blank(model: Model) -> Model:
    """With blank weights and a blank tokenizer, so that any format can lay it out."""
    recorded = str(model.hf_config.get("torch_dtype") or model.hf_config.get("dtype"))
    dtype = DType[recorded] if recorded in ("bfloat16", "float16") else DType.float32
    weights = {w: Zeros(shape, dtype) for w, shape in shapes(model.architecture).items()}
    files: dict[str, Tensor] = {"tokenizer_config.json": InMemory(b"{}")}
    return replace(model, weights=dict(weights), files=files)


def _caveats(model: Model, fitted: Model) -> list[str]:
    return [
        f"The target has no {name}. This config is for weights that have it multiplied in."
        for name in folded_scales(model.architecture, fitted.architecture)
    ]
