"""Codecs: they turn stored codes and scales into lazy values, and values into codes and scales.

A codec goes by stored names, so it serves a model of any family. `config` says which schemes a
checkpoint declares, and each scheme has a module that implements `interface.Scheme`.
"""

from dataclasses import dataclass, replace
from typing import Any

from weightferry.codecs.interface import Parts, Scheme, require_zero
from weightferry.containers.documents import MOST_JSON_BYTES, Document, read_json
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.state_dict import StateDict
from weightferry.tensors import Stored, Tensor

KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second
_EXPERT_DTYPE = "expert_dtype"  # DeepSeek V4 has this part of its quantisation at the top level
_TEXT = "text_config"  # a multimodal config may have them there
_MODELOPT_FILE = "hf_quant_config.json"  # the only place where early ModelOpt describes it

_ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_global_scale", ".input_zero_point"),
    *(".output_scale", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_output_scale"),
)
# Decoding leaves none of these, unless the checkpoint has a layout that its config does not state.
_UNDECODED = ("weight_packed", "weight_g_idx", ".pre_quant_scale", "_proj_blocks")


@dataclass(frozen=True)
class Quantisation:
    """How a source was stored, so that a model that nothing changes is copied as it is."""

    title: str  # its schemes, for messages
    settings: Document  # the keys of its config that describe it
    files: dict[str, Tensor]  # the side files that do
    tensors: dict[str, Tensor]  # all that it stores: codes, scales and the rest
    weight_of: dict[str, str]  # for codes and scales, the name of the weight that they decode to

    def restore(self, state: StateDict, findings: Findings) -> StateDict:
        """`state` with the source's own tensors, but for those that the model left out."""
        out = findings.left_out
        kept = {n: t for n, t in self.tensors.items() if self.weight_of.get(n, n) not in out}
        state = _with_settings(state, self.settings)
        return replace(state, tensors=kept, files=state.files | self.files)

    def leave_activation_scales(self, findings: Findings) -> None:
        if names := [name for name in self.tensors if name.endswith(_ACTIVATION_SCALES)]:
            findings.leave_behind(f"activation scales: {some(names, 1)}")


def decode(
    state: StateDict, corrections: Corrections, findings: Findings
) -> tuple[StateDict, Quantisation | None]:
    """The state dict that the model would have unquantised. An unknown scheme stops the run."""
    plain = _with_settings(state, {})
    if (declared := _declared(state, corrections, findings)) is None:
        return plain, None
    schemes, settings = declared
    tensors, weight_of, titles = _decode_all(schemes, Parts(state.tensors, state.where, findings))
    files = {name: file for name, file in state.files.items() if name == _MODELOPT_FILE}
    source = Quantisation(" and ".join(titles), settings, files, state.tensors, weight_of)
    if not titles:
        findings.skip("quantization_config, since no weight is quantised")
        source.leave_activation_scales(findings)
    return replace(plain, tensors=tensors), source if titles else None


def _schemes_of(declared: Any, key: str, where: object) -> list[Scheme]:
    from weightferry.codecs.config import schemes_of  # most checkpoints need no codec

    return schemes_of(declared, key, where)


def _declared(
    state: StateDict, corrections: Corrections, findings: Findings
) -> tuple[list[Scheme], Document] | None:
    """The schemes of a quantised checkpoint, and the settings that declare them."""
    for config in state.configs.values():
        text = config.values.get(_TEXT)
        values = (text if isinstance(text, dict) else {}) | config.values
        cfg = TypedConfig(values, config.where, findings, corrections)
        if key := next((key for key in KEYS if cfg.raw(key)), None):
            settings = {KEYS[0]: cfg.raw(key)}
            if _EXPERT_DTYPE in values:
                settings[_EXPERT_DTYPE] = values[_EXPERT_DTYPE]
            return _schemes_of(cfg.raw(key), key, cfg.where), settings
    if isinstance(side_file := state.files.get(_MODELOPT_FILE), Stored):
        document = read_json(side_file.file, MOST_JSON_BYTES)  # it may list every layer
        return _schemes_of(document, "it", side_file.file), {}
    return None


def _decode_all(
    schemes: list[Scheme], stored: Parts
) -> tuple[dict[str, Tensor], dict[str, str], list[str]]:
    """The plain tensors, the weight that each code and scale went into, and the schemes in use."""
    found: dict[str, Tensor] = {}
    weight_of: dict[str, str] = {}
    titles = set()
    for name in stored.tensors:
        for scheme in schemes:
            if (decoded := scheme.decode(name, stored)) is None:
                continue
            if decoded.name != name and decoded.name in stored.tensors:
                raise DamagedError(stored.where, f"it has both {decoded.name} and {name}")
            found[name] = decoded.values
            weight_of |= dict.fromkeys((name, *decoded.parts), decoded.name)
            titles.add(scheme.title)
            if (zero_point := decoded.name + "_zero_point") in stored.tensors:
                require_zero(zero_point, stored)
                weight_of[zero_point] = decoded.name
            break

    plain = {}
    for name, tensor in stored.tensors.items():
        if name in found:
            plain[weight_of[name]] = found[name]
        elif name not in weight_of and not name.endswith(_ACTIVATION_SCALES):
            plain[name] = tensor
    if left := undecoded(plain):
        raise RefusedError(
            f"{stored.where} is quantised in a way that weightferry cannot decode: its config "
            f"does not account for {some(left, 2)}. Convert the unquantised checkpoint."
        )
    return plain, weight_of, sorted(titles)


def undecoded(tensors: dict[str, Tensor]) -> list[str]:
    """The names of the tensors that can only be codes or scales."""
    return [
        name
        for name, tensor in tensors.items()
        if name.endswith(_UNDECODED) or tensor.dtype.name.startswith("float8")
    ]


def encoded(state: StateDict, tensors: dict[str, Tensor], config: Document) -> StateDict:
    """`state` with the tensors and the `quantization_config` that a scheme's `encode` gave."""
    return replace(_with_settings(state, {KEYS[0]: config}), tensors=tensors)


def without_config(document: Document) -> Document:
    """A model's config without the keys that describe its quantisation."""
    return {
        key: without_config(value) if key == _TEXT and isinstance(value, dict) else value
        for key, value in document.items()
        if key not in (*KEYS, _EXPERT_DTYPE)
    }


def _with_settings(state: StateDict, settings: Document) -> StateDict:
    """`state` with nothing but `settings` to describe its quantisation."""
    configs = {
        kind: file._replace(values=without_config(file.values) | settings)
        for kind, file in state.configs.items()
    }
    files = {name: file for name, file in state.files.items() if name != _MODELOPT_FILE}
    return replace(state, configs=configs, files=files)
