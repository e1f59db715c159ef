"""Reads and writes a model as the class of Megatron-Bridge that a `Provider` describes."""

from dataclasses import replace
from typing import TypeVar

from weightferry.dialects.megatron import hybrid_names, names, tensors
from weightferry.dialects.megatron.blocks import RANK_RULES, RULES
from weightferry.dialects.megatron.bridge import post_norms, towers
from weightferry.dialects.megatron.bridge.provider import Nesting, OpaqueNames, Provider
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
    held = architecture(provider, TypedConfig(_settings(provider, a), "the output"), vocab_size)
    is_corrected = provider.after_loading is post_norms.correct_epsilon  # to any epsilon
    return held.replace(post_norm_eps=a.post_norm_eps) if is_corrected else held


def with_origin(provider: Provider, model: Model, cfg: TypedConfig) -> Model:
    a = model.architecture
    return replace(model, family=provider.family(a), hf_config=provider.hf_config(cfg, a))


def config(provider: Provider, model: Model, layout: Layout | None = None) -> Values:
    """The `model` section of run_config.yaml. That of rank files has their layout."""
    a = model.architecture
    common = config_writer.for_bridge(model)
    values = {key: value for key, value in common.items() if key not in provider.own_keys}
    if provider.doubles_layers:
        values.pop("transformer_layer_spec", None)
    values |= _settings(provider, a) | {"num_moe_experts": a.num_experts or None}
    values |= {"_target_": provider.classes[0]} | provider.more_config(model)
    if layout:
        values |= bridge_ranks.settings(a, layout) | stages(provider, a, layout)
    return _nested(values, provider.nesting) if provider.nesting else values


def stages(provider: Provider, a: Architecture, layout: Layout) -> Values:
    """The settings that take the place of the end stages' sizes, where layers are doubled.

    Some of those classes take the ends of stages from nothing but the pattern.
    """
    if not provider.doubles_layers:
        return {}
    counts = layout.layers_per_stage(a.num_hidden_layers)
    assert counts
    depths = [2 * count // layout.vp for count in counts * layout.vp]
    staged = pattern.in_stages(_settings(provider, a)[pattern.KEY], depths)
    return {pattern.KEY: staged} | bridge_ranks.end_stages(Layout())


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
    return provider.doubles_layers and pattern.KEY in cfg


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
    tower = [name for name in whole.tensors if name.startswith(provider.tower)]
    if provider.opaque:
        joined = _joined_tower(provider.opaque, tower, whole, findings)
        whole = replace(whole, tensors=whole.tensors | joined)
    model, inventory = tensors.take(whole, a, findings, rules)
    if provider.opaque:
        weights = towers.read_opaque(
            provider.opaque, inventory, [n for n in tower if n in inventory]
        )
        model = replace(model, weights={**model.weights, **weights})
    model = with_origin(provider, model, cfg)
    for warning in provider.warnings(a, False):
        findings.warn(warning)
    inventory.close()
    return model


def _joined_tower(
    spelling: OpaqueNames, tower: list[str], state: StateDict, findings: Findings
) -> dict[str, Tensor]:
    """Those tensors of an opaque tower that ranks divide. Their copies of the others must agree."""
    joined = {}
    for name in filter(state.shards.__contains__, tower):
        shards = state.shards[name]
        if name in spelling.divided and shards[0].tensor.shape:
            joined[name] = concat([shard.tensor for shard in shards])
        else:
            tensors.check_copies(state.stored_names[name], shards, findings)
    return joined


def write(provider: Provider, model: Model) -> dict[str, Tensor]:
    named = tensors.write(_without_opaque_tower(model), [*provider.rules, *RULES])
    if provider.opaque:
        named |= towers.write_opaque(provider.opaque, model)
    return _as_stored(provider, named, model.architecture)


def write_shards(provider: Provider, model: Model, layout: Layout) -> dict[str, list[Shard]]:
    rules = [*provider.rules, *RANK_RULES]
    shards = tensors.write_shards(_without_opaque_tower(model), layout, rules, engine=True)
    if provider.opaque:
        shards |= _tower_shards(provider.opaque, model, layout.tp)
    if provider.renames_only_torch_dist:
        provider = replace(provider, to_stored=lambda name, a: name)
    return _as_stored(provider, shards, model.architecture)


def _tower_shards(spelling: OpaqueNames, model: Model, tp: int) -> dict[str, list[Shard]]:
    shards = {}
    for name, tensor in towers.write_opaque(spelling, model).items():
        if name not in spelling.divided:
            shards[name] = [Shard(tensor)]
        elif (rows := tensor.shape[0]) % tp:
            raise UsageError(
                f"Tensor parallel size {tp} does not divide the {rows} rows of {name}."
            )
        else:
            shards[name] = list(map(Shard, tensor.chunk(0, tp)))
    return shards


def _without_opaque_tower(model: Model) -> Model:
    ruled = {weight: t for weight, t in model.weights.items() if weight.role != OpaqueTower.role}
    return replace(model, weights=ruled)


def _as_stored(provider: Provider, named: dict[str, T], a: Architecture) -> dict[str, T]:
    def stored(name: str) -> str:
        if name.startswith(provider.tower):
            return provider.to_stored(name, a)
        numbered = hybrid_names.hybrid_name(name, pairs=True) if provider.doubles_layers else name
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
    return layout.with_doubled_layers() if provider.doubles_layers else layout


def correction(provider: Provider, a: Architecture, findings: Findings) -> str:
    """The statement that a loaded `model` needs, if any. The report's warnings say why."""
    for warning in provider.warnings(a, True):
        findings.warn(warning)
    return provider.after_loading(a)


def unstacked(provider: Provider, a: Architecture) -> tuple[str, ...]:
    stacks = provider.stacks_layers(a) and not (provider.doubles_layers or a.has_unlike_layers)
    return () if stacks else (provider.prefix + names.DECODER,)
