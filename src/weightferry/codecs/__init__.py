"""Codecs: they turn stored codes and scales into lazy values, and values into codes and scales.

A codec goes by stored names, so it serves a model of any family. FP8 is the only one.
"""

from dataclasses import dataclass, replace
from typing import Any

from weightferry.codecs import fp8
from weightferry.findings import Findings
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor

KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second
_TEXT = "text_config"  # a multimodal config may have them there


@dataclass(frozen=True)
class Quantisation:
    """How a source was stored, so that a model that nothing changes is copied as it is."""

    config: dict[str, Any]  # its `quantization_config`
    tensors: dict[str, Tensor]  # all that it stores: codes, scales and the rest
    activation_scales: list[str]

    def restore(self, state: StateDict, findings: Findings) -> StateDict:
        """`state` with the source's own tensors, but for those that the model left out."""
        out = findings.left_out
        kept = {n: t for n, t in self.tensors.items() if not {n, fp8.weight_of(n)} & out}
        return replace(_with_config(state, self.config), tensors=kept)


def decode(
    state: StateDict, corrections: Corrections, findings: Findings
) -> tuple[StateDict, Quantisation | None]:
    """The state dict that the model would have unquantised. An unknown scheme stops the run."""
    for config in state.configs.values():
        text = config.values.get(_TEXT)
        values = (text if isinstance(text, dict) else {}) | config.values
        cfg = TypedConfig(values, config.where, findings, corrections)
        if key := next((key for key in KEYS if cfg.raw(key)), None):
            break
    else:
        return _with_config(state, None), None

    tensors = fp8.decode(fp8.scheme_of(cfg, key), state.tensors, state.where, findings)
    decoded = replace(_with_config(state, None), tensors=tensors)
    activation_scales = fp8.activation_scales(state.tensors)
    if any(tensor.dtype in fp8.CODES for tensor in state.tensors.values()):
        return decoded, Quantisation(cfg.raw(key), state.tensors, activation_scales)
    findings.leave_behind("quantization_config, since no weight is quantised")
    fp8.leave_behind(activation_scales, findings)
    return decoded, None


def encode(state: StateDict) -> StateDict:
    """With the codes and scales of each tensor that `fp8.quantised` has made."""
    tensors, config = fp8.encode(state.tensors)
    return replace(_with_config(state, config), tensors=tensors)


def without_config(document: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_config(value) if key == _TEXT and isinstance(value, dict) else value
        for key, value in document.items()
        if key not in KEYS
    }


def _with_config(state: StateDict, config: dict[str, Any] | None) -> StateDict:
    added = {KEYS[0]: config} if config else {}
    configs = {
        kind: file._replace(values=without_config(file.values) | added)
        for kind, file in state.configs.items()
    }
    return replace(state, configs=configs)
