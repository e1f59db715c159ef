"""Reads and writes a model as the class of Megatron-Bridge that a `Provider` describes."""

from dataclasses import replace

from weightferry.dialects.megatron import (
    config_writer,
    hybrid_names,
    model_config,
    names,
    pattern,
    tensors,
)
from weightferry.dialects.megatron.blocks import RULES
from weightferry.dialects.megatron.overlay import Overlay
from weightferry.dialects.megatron.provider import Nesting, Provider
from weightferry.findings import Findings
from weightferry.mapping.settings import Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor

# What every `ModelConfig` keeps outside its inner config.
_OUTER_KEYS = """
    _target_ vocab_size seq_length share_embeddings_and_output_weights position_embedding_type
    rotary_base rotary_percent rope_scaling rope_scaling_factor seq_len_interpolation_factor
    make_vocab_size_divisible_by should_pad_vocab transformer_layer_spec hybrid_layer_pattern
    hybrid_stack_spec scatter_embedding_sequence_parallel
"""


def table(provider: Provider) -> Table:
    hidden = dict.fromkeys(provider.own_keys)

    def read_common(cfg: TypedConfig, features: Features) -> Values:
        for key in hidden:
            cfg.raw(key)  # so that no switch objects to it
        return model_config.CARRIED.read(Overlay(cfg, hidden), features)

    def write_common(a: Architecture) -> Values:
        return {k: v for k, v in model_config.CARRIED.write(a).items() if k not in hidden}

    return Table(Derived(read_common, write_common), *provider.settings, model_config.NOT_CARRIED)


def architecture(provider: Provider, cfg: TypedConfig, vocab_size: int) -> Architecture:
    model_config.object_to_custom_layers(cfg, *provider.layer_specs)
    if _has_pairs(provider, cfg):
        cfg = Overlay(cfg, pattern.as_plain(cfg, provider.of_letters))
    return table(provider).architecture(cfg, vocab_size=vocab_size)


def read_back(provider: Provider, a: Architecture, vocab_size: int) -> Architecture:
    return architecture(provider, TypedConfig(_settings(provider, a), "the output"), vocab_size)


def with_origin(provider: Provider, model: Model, cfg: TypedConfig) -> Model:
    a = model.architecture
    return replace(model, family=provider.family(a), hf_config=provider.hf_config(cfg, a))


def config(provider: Provider, model: Model) -> Values:
    """The `model` section of run_config.yaml."""
    a = model.architecture
    common = config_writer.for_bridge(model)
    values = {key: value for key, value in common.items() if key not in provider.own_keys}
    if provider.mixer_letter:
        values.pop("transformer_layer_spec", None)
    values |= _settings(provider, a) | {"num_moe_experts": a.num_experts or None}
    values |= {"_target_": provider.classes[0]} | provider.more_config(model)
    return _nested(values, provider.nesting) if provider.nesting else values


def _settings(provider: Provider, a: Architecture) -> Values:
    values = table(provider).write(a)
    return pattern.doubled(values, a, provider.mixer_letter) if provider.mixer_letter else values


def _nested(values: Values, nesting: Nesting) -> Values:
    keys = {*_OUTER_KEYS.split(), *nesting.outer_keys}
    inner = {key: value for key, value in values.items() if key not in keys}
    outer = {key: value for key, value in values.items() if key in keys}
    transformer = {"_target_": nesting.transformer, **inner}
    return outer | {"_builder_": nesting.builder, "transformer": transformer}


def _has_pairs(provider: Provider, cfg: TypedConfig) -> bool:
    """An earlier release of Bridge may have built the same class with plain numbers."""
    return provider.mixer_letter is not None and pattern.KEY in cfg


def with_plain_names(
    provider: Provider, state: StateDict, a: Architecture, cfg: TypedConfig
) -> StateDict:
    pairs = _has_pairs(provider, cfg)
    renamed = replace(state, tensors={}, stored_names={})
    for stored, tensor in state.tensors.items():
        name = provider.from_stored(stored.removeprefix(provider.prefix), a)
        if pairs and not name.startswith(provider.tower):
            name = hybrid_names.plain_name(name, pairs=True)
        renamed.add(name, tensor, state.stored_names.get(stored, stored))
    return renamed


def read(
    provider: Provider, state: StateDict, a: Architecture, cfg: TypedConfig, findings: Findings
) -> Model:
    renamed = with_plain_names(provider, state, a, cfg)
    model, inventory = tensors.take(renamed, a, findings, [*provider.rules, *RULES])
    model = with_origin(provider, model, cfg)
    left = [name for name in renamed.tensors if name.startswith(provider.tower)]
    tower = provider.read_tower(inventory, [name for name in left if name in inventory], model)
    for note in provider.notes(a, False):
        findings.note(note)
    inventory.close()
    return replace(model, weights={**model.weights, **tower})


def write(provider: Provider, model: Model) -> dict[str, Tensor]:
    a = model.architecture
    ruled = {weight: t for weight, t in model.weights.items() if weight.role != OpaqueTower.role}
    named = tensors.write(replace(model, weights=ruled), [*provider.rules, *RULES])
    stored = {}
    for name, tensor in {**named, **provider.write_tower(model)}.items():
        if name.startswith(provider.tower):
            stored[provider.to_stored(name, a)] = tensor
        else:
            numbered = hybrid_names.hybrid_name(name, pairs=True) if provider.mixer_letter else name
            stored[provider.prefix + provider.to_stored(numbered, a)] = tensor
    return stored


def how_to_load(provider: Provider, a: Architecture, call: str, findings: Findings) -> str:
    for note in provider.notes(a, True):
        findings.note(note)
    statement = provider.after_loading(a)
    return f"model = {call}; {statement}" if statement else call


def unstacked(provider: Provider, a: Architecture) -> tuple[str, ...]:
    stacks = provider.stacks_layers(a) and not (provider.mixer_letter or a.has_unlike_layers)
    return () if stacks else (provider.prefix + names.DECODER,)
