"""What a PEFT adapter says of itself, which needs no base model."""

import re

from weightferry.dialects.hf import adapter_config
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.adapter import AdapterSummary
from weightferry.state_dict import StateDict

_ADAPTED_MODULE = re.compile(r"([^.]+)(?:\.base_layer)*\.lora_")


def summarise(state: StateDict, findings: Findings) -> AdapterSummary:
    """A variant that cannot be merged is described too, and leaves a refusal in the findings."""
    file = state.configs[adapter_config.NAME]
    try:
        adapter_config.AdapterConfig(*file, findings)
    except RefusedError as error:
        findings.refusals.append(str(error))
    cfg = TypedConfig(*file)
    kind = cfg.get("peft_type", str, "LORA")
    if is_lora := kind.upper() == "LORA":
        variants = {"use_dora": "DoRA", "use_rslora": "rsLoRA"}
        kind = next((name for key, name in variants.items() if cfg.get(key, bool)), "LoRA")
    matches = map(_ADAPTED_MODULE.search, state.tensors)
    return AdapterSummary(
        kind=kind,
        rank=cfg.get("r", int, adapter_config.RANK) if is_lora else cfg.get("r", int),
        alpha=cfg.get("lora_alpha", float, adapter_config.ALPHA) if is_lora else None,
        targets=sorted({match[1] for match in matches if match}),
        base_model=cfg.get("base_model_name_or_path", str),
        bytes=sum(tensor.nbytes for tensor in state.tensors.values()),
        rank_pattern=cfg.get("rank_pattern", dict[str, int], {}),
        alpha_pattern=cfg.get("alpha_pattern", dict[str, float], {}),
        modules_to_save=cfg.get("modules_to_save", list[str], []),
    )
