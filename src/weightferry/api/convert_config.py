"""`convert_config`: a model's settings alone, as `convert` would write them beside the weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from posixpath import basename
from typing import Any

import msgspec

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError, suggestion
from weightferry.findings import ACCEPTED, Findings
from weightferry.mapping.typed_config import Corrections
from weightferry.model import Model
from weightferry.model.architecture import FEATURES
from weightferry.model.edits import scales
from weightferry.options import settings_in
from weightferry.pipeline import accepted_names
from weightferry.pipeline.fit import fit, with_heads_for
from weightferry.pipeline.target import Target
from weightferry.pipeline.transform.heads import with_random_head
from weightferry.storage import Address, locate
from weightferry.tensors import DType, Tensor, Zeros
from weightferry.tensors.in_memory import InMemory


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """What `convert_config` returns."""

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
    entry = formats.named(source_format) if source_format else formats.of_config(file)
    found = entry.load().read_config(file)
    described = found.dialect.read_config(
        found.state, ReadOptions(corrections=corrections), findings
    )
    accepted_names.reject_unknown(findings)
    for key in corrections.unknown():
        raise UsageError(
            f"--set {key} names no setting.{suggestion(key, {*corrections.known, *FEATURES})}"
        )

    takes_model = hasattr(formats.named(to).load(), "model")
    target = Target.of(to, {"model": model} if takes_model else {})
    writer = target.format.for_config_alone()
    target = replace(target, format=writer)
    blank = with_heads_for(_blank(described), target, Findings())
    if not blank.architecture.num_labels and writer.dialect.nearest(blank).has_head:
        blank = with_random_head(blank, Findings())  # a config has no weights to lack
    fitted = fit(blank, None, target, findings)
    output = writer.lay_out(writer.dialect.write(fitted, findings))
    written = next(f for f in output.files if basename(f.name) == writer.config_name)
    content = written.extents[0].content
    assert isinstance(content, bytes)
    return Config(
        format=target.name,
        name=writer.config_name,
        text=content.decode(),
        notes=findings.about(ACCEPTED) + _caveats(blank, fitted),
        left_behind=findings.left_behind,
    )


def _blank(model: Model) -> Model:
    """With blank weights and a blank tokenizer, so that any format can lay it out."""
    recorded = str(model.hf_config.get("torch_dtype") or model.hf_config.get("dtype"))
    dtype = DType[recorded] if recorded in ("bfloat16", "float16") else DType.float32
    weights = {w: Zeros(shape, dtype) for w, shape in model.architecture.shapes().items()}
    files: dict[str, Tensor] = {"tokenizer_config.json": InMemory(b"{}")}
    return replace(model, weights=dict(weights), files=files)


def _caveats(model: Model, fitted: Model) -> list[str]:
    return [
        f"The target has no setting for {name}, so this config is right only for weights that "
        f"have {name} multiplied in, as `weightferry convert` writes them."
        for name in (edit.multiplier for edit in scales(model.architecture, fitted.architecture))
    ]
