"""A LoRA adapter as NeMo 2 saves it."""

from dataclasses import replace

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import adapter
from weightferry.dialects.megatron.settings import arguments, model_config
from weightferry.dialects.nemo import departures, model_yaml
from weightferry.dialects.nemo.classes import LLAMA4, NemoClass
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.adapter import Adapter, AdapterSummary
from weightferry.state_dict import StateDict

METADATA = "adapter_metadata.json"


def read(state: StateDict, base: Model | None, options: ReadOptions, findings: Findings) -> Adapter:
    document, where = file = state.configs[model_yaml.MODEL_YAML]
    peft = adapter.settings_of(document.get("model_transform"), where)
    # An adapter carries no settings along, so none of them is a reason to stop.
    cls, cfg, a = model_yaml.read(file, options, Findings(), vocab_size=1)
    config = TypedConfig(document["config"], where)
    a = _as_trained(cls, a, cfg, base, findings)
    size, layout = config.get("vocab_size", int), arguments.layout(config)
    run = adapter.AdapterRun(peft, a, size, layout, always_halves=True)
    found = adapter.from_weights(state, run, base, findings, model_yaml.RULES)

    canonical = model_config.name_of(peft.raw("_target_")) == adapter.CANONICAL
    if canonical and a.num_key_value_heads > 1 and any(w.role == "q" for w in found.updates):
        raise RefusedError(
            f"{state.where} is a {adapter.CANONICAL} on linear_q, linear_k and linear_v. NeMo adds "
            "their outputs end to end to a layer that interleaves them by group, so they are not "
            "updates of q, k and v. Train with LoRA, or in Megatron-Bridge."
        )
    return replace(found, family=cls.family)


def _as_trained(
    cls: NemoClass, a: Architecture, cfg: TypedConfig, base: Model | None, findings: Findings
) -> Architecture:
    """Like a whole run, an adapter has learnt what NeMo computes. `--set` changes the base."""
    ours = base.architecture if base else a
    if cls is LLAMA4 and not ours.rope_scaling:
        a = a.replace(rope_scaling=None)  # NeMo never applies it
    cfg.findings = findings
    merged = a.replace(max_position_embeddings=ours.max_position_embeddings)
    departures.report(cls, merged, cfg, was_trained=lambda: True)
    return a


def summarise(state: StateDict, findings: Findings) -> AdapterSummary:
    document, where = state.configs[model_yaml.MODEL_YAML]
    base = TypedConfig(*state.configs[METADATA]).get("model_ckpt_path", str)
    return adapter.summary_of(state, adapter.settings_of(document["model_transform"], where), base)
