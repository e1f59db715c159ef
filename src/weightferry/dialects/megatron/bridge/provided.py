"""Reads and writes a model as the class of Megatron-Bridge that a `Provider` describes."""

from dataclasses import replace
from typing import TypeVar

from weightferry.dialects.megatron import hybrid_names, names, tensors
from weightferry.dialects.megatron.blocks import RANK_RULES, RULES
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.launch import bridge_ranks
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import config_writer, model_config, pattern
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.mapping.settings import Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.state_dict import Shard, StateDict
from weightferry.tensors import Tensor, concat

T = TypeVar("T")

_PARALLELISMS = {"tp": "tensor", "pp": "pipeline"}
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


def config(provider: Provider, model: Model, layout: Layout | None = None) -> Values:
    """The `model` section of run_config.yaml. That of rank files has their layout."""
    a = model.architecture
    common = config_writer.for_bridge(model)
    values = {key: value for key, value in common.items() if key not in provider.own_keys}
    if provider.mixer_letter:
        values.pop("transformer_layer_spec", None)
    values |= _settings(provider, a) | {"num_moe_experts": a.num_experts or None}
    values |= {"_target_": provider.classes[0]} | provider.more_config(model)
    if layout and provider.mixer_letter:
        # Some of these classes take the ends of stages from nothing but the pattern.
        depths = as_built(provider, layout).layers_per_stage(values["num_layers"])
        assert depths
        values[pattern.KEY] = pattern.in_stages(values[pattern.KEY], depths)
        layout = replace(layout, first_stage_layers=None, last_stage_layers=None)
    values |= bridge_ranks.settings(a, layout) if layout else {}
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

    def plain(stored: str) -> str:
        name = provider.from_stored(stored.removeprefix(provider.prefix), a)
        is_doubled = pairs and not name.startswith(provider.tower)
        return hybrid_names.plain_name(name, pairs=True) if is_doubled else name

    return names.renamed(state, plain)


def read(
    provider: Provider, state: StateDict, a: Architecture, cfg: TypedConfig, findings: Findings
) -> Model:
    rules = [*provider.rules, *RULES]
    whole = tensors.joined(with_plain_names(provider, state, a, cfg), a, findings, rules)
    if a.tower:
        whole = replace(whole, tensors=whole.tensors | _joined_tower(provider, whole, findings))
    model, inventory = tensors.take(whole, a, findings, rules)
    model = with_origin(provider, model, cfg)
    left = [name for name in whole.tensors if name.startswith(provider.tower) and name in inventory]
    tower = provider.read_tower(inventory, left, model)
    for note in provider.notes(a, False):
        findings.warn(note)
    inventory.close()
    return replace(model, weights={**model.weights, **tower})


def _joined_tower(provider: Provider, state: StateDict, findings: Findings) -> dict[str, Tensor]:
    """Those tensors of an opaque tower that ranks divide. Their copies of the others must agree."""
    joined = {}
    for name, shards in state.shards.items():
        if name in provider.divided_in_tower and shards[0].tensor.shape:
            joined[name] = concat([shard.tensor for shard in shards])
        elif name.startswith(provider.tower):
            tensors.check_copies(state.stored_names[name], shards, findings)
    return joined


def write(provider: Provider, model: Model) -> dict[str, Tensor]:
    named = tensors.write(_without_opaque_tower(model), [*provider.rules, *RULES])
    return _as_stored(provider, {**named, **provider.write_tower(model)}, model.architecture)


def write_shards(provider: Provider, model: Model, layout: Layout) -> dict[str, list[Shard]]:
    rules = [*provider.rules, *RANK_RULES]
    shards = tensors.write_shards(_without_opaque_tower(model), layout, rules, engine=True)
    for name, tensor in provider.write_tower(model).items():
        if name not in provider.divided_in_tower:
            shards[name] = [Shard(tensor)]
        elif (rows := tensor.shape[0]) % layout.tp:
            raise UsageError(
                f"Tensor parallel size {layout.tp} does not divide the {rows} rows of {name}."
            )
        else:
            shards[name] = list(map(Shard, tensor.chunk(0, layout.tp)))
    if provider.renames_only_torch_dist:
        provider = replace(provider, to_stored=lambda name, a: name)
    return _as_stored(provider, shards, model.architecture)


def _without_opaque_tower(model: Model) -> Model:
    ruled = {weight: t for weight, t in model.weights.items() if weight.role != OpaqueTower.role}
    return replace(model, weights=ruled)


def _as_stored(provider: Provider, named: dict[str, T], a: Architecture) -> dict[str, T]:
    def stored(name: str) -> str:
        if name.startswith(provider.tower):
            return provider.to_stored(name, a)
        numbered = hybrid_names.hybrid_name(name, pairs=True) if provider.mixer_letter else name
        return provider.prefix + provider.to_stored(numbered, a)

    return {stored(name): each for name, each in named.items()}


def require_fit(provider: Provider, layout: Layout, a: Architecture) -> None:
    for option in provider.lacks_parallelism:
        if getattr(layout, option) > 1:
            raise UsageError(
                f"Megatron-Bridge builds this model as its {provider.title}, which has no "
                f"{_PARALLELISMS[option]} parallelism. Pass --{option} 1."
            )
    layout.require_fit(a, legacy_model=False)


def as_built(provider: Provider, layout: Layout) -> Layout:
    """The layout in Megatron's own layers, of which the class may make two for each."""
    return layout.with_doubled_layers() if provider.mixer_letter else layout


def correction(provider: Provider, a: Architecture, findings: Findings) -> str:
    """The statement that a loaded `model` needs, if any. The report's notes say why."""
    for note in provider.notes(a, True):
        findings.warn(note)
    return provider.after_loading(a)


def unstacked(provider: Provider, a: Architecture) -> tuple[str, ...]:
    stacks = provider.stacks_layers(a) and not (provider.mixer_letter or a.has_unlike_layers)
    return () if stacks else (provider.prefix + names.DECODER,)
