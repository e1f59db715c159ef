"""Which settings describe a Megatron run: its `args`, Bridge's config, or the base model."""

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import providers
from weightferry.dialects.megatron.bridge import post_norms, provided
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import (
    arguments,
    forks,
    model_config,
    pattern,
    releases,
    rope_limits,
)
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.dialects.megatron.source import from_base, slime, slime_indexer, source_limits
from weightferry.errors import show
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.compare import differences, real_differences
from weightferry.model.features import Size
from weightferry.model.run import Run, UncertainLength
from weightferry.state_dict import ConfigFile, StateDict

_SLIME_LENGTH = 4096  # which it puts in place of a length that the user did not give
_PADDING_KEYS = {"vocab_size", "make_vocab_size_divisible_by"}


def read(
    state: StateDict, options: ReadOptions, findings: Findings, *, legacy_model: bool, ours: bool
) -> tuple[Architecture, Run]:
    """The architecture has no `vocab_size` yet, since only the tensors give that reliably."""
    cfg = leading_config(state, options, findings, legacy_model=legacy_model)
    has_args, uncertain = not _bridge_leads(state, options), None
    is_from_base = has_args and from_base.builds_the_model(cfg)
    if is_from_base:
        a, base = from_base.whole(options.base, cfg, state), None
    elif has_args:
        stock = slime.with_delta_nets(_unpaired(cfg), state, options.base)
        stock = slime_indexer.with_indexers(stock, state)
        a, base = arguments.TABLE.architecture(stock, vocab_size=1), options.base
        slime.require_known_norm(a, cfg)
        if releases.is_slime(cfg) and a.max_position_embeddings == _SLIME_LENGTH:
            uncertain = UncertainLength("the placeholder of slime and miles", trained=0)
        if RUN_CONFIG in state.configs:
            bridge = model_config.config_in(state.configs[RUN_CONFIG], options, findings)
            _require_agreement(a, cfg, bridge)
        elif not ours:
            source_limits.require_one_reading(a, cfg, legacy_model=legacy_model)
    else:
        a = of_bridge(cfg, vocab_size=1)
        # Such a class implies features for which its config has no key.
        base = None if providers.named_in(cfg) else options.base
        if a.positions != "learned":  # training replaces the model's length with its own
            uncertain = UncertainLength("the run's seq_length", a.max_position_embeddings)

    recorded = options.base if options.base and is_from_base else a
    if not (ours or is_from_base):
        a = as_computed(a, cfg)
    layout = arguments.layout(cfg)
    # Beside a provider's config, our own `args` say only what that has no key for.
    saved = state.configs.get(ARGS)
    own = TypedConfig(saved.values, saved.where) if saved and not has_args else cfg
    a = post_norms.with_saved_epsilon(a, own)
    run = Run(
        parallelism=layout.sizes(experts=a.num_experts > 0),
        padding=(arguments if has_args else model_config).padding(own, layout.tp),
        trained_length=cfg.get("seq_length", Size, 0),
        uncertain_length=uncertain,
        changed_features=tuple(differences(recorded, a)),
        added_tokens=forks.added_tokens(cfg),
    )
    return (from_base.unstated(a, base, cfg) if base and not ours else a), run


def of_bridge(cfg: TypedConfig, vocab_size: int) -> Architecture:
    if provider := providers.named_in(cfg):
        return provided.architecture(provider, cfg, vocab_size)
    model_config.object_to_custom_code(cfg)
    return model_config.BRIDGE_TABLE.architecture(_unpaired(cfg), vocab_size=vocab_size)


def as_computed(a: Architecture, cfg: TypedConfig) -> Architecture:
    provider = providers.named_in(cfg)
    return rope_limits.as_computed(a, cfg, provider, has_pattern=pattern.is_stated(cfg))


def _unpaired(cfg: TypedConfig) -> TypedConfig:
    return Overlay(cfg, pattern.as_plain(cfg)) if pattern.has_pairs(cfg) else cfg


def provider_of(
    state: StateDict, options: ReadOptions, findings: Findings
) -> tuple[Provider, TypedConfig] | None:
    """Bridge's class and its config, unless the model is a plain one."""
    if RUN_CONFIG not in state.configs:
        return None
    cfg = model_config.config_in(state.configs[RUN_CONFIG], options, findings)
    provider = providers.named_in(cfg)
    return (provider, cfg) if provider else None


def _bridge_leads(state: StateDict, options: ReadOptions) -> bool:
    stated = state.configs[ARGS].values.keys() if ARGS in state.configs else set()
    alone = RUN_CONFIG in state.configs and stated <= _PADDING_KEYS
    return alone or provider_of(state, options, Findings()) is not None


def layout_of(state: StateDict, options: ReadOptions) -> Layout:
    """For a format that must know which ranks there are."""
    return arguments.layout(leading_config(state, options, Findings()))


def leading_config(
    state: StateDict, options: ReadOptions, findings: Findings, *, legacy_model: bool = False
) -> TypedConfig:
    if _bridge_leads(state, options):
        return model_config.config_in(state.configs[RUN_CONFIG], options, findings)
    saved, where = state.configs.get(ARGS, ConfigFile({}, state.where))
    values = forks.without_placeholders(saved)
    if not legacy_model:  # megatron-core's model never looks at this flag
        values["openai_gelu"] = False
    return TypedConfig(values, f"args in {where}", findings, options.corrections)


def _require_agreement(ours: Architecture, args: TypedConfig, run_config: TypedConfig) -> None:
    """We write both descriptions, for Megatron-LM and for Bridge. A user may edit only one."""
    if run_config.raw("_target_") != model_config.plain_class(ours):
        return
    theirs = model_config.BRIDGE_TABLE.architecture(run_config, vocab_size=1)
    if ours.num_labels:  # Bridge's config has no field for a score head
        ours = ours.replace(num_labels=0, has_head=theirs.has_head)
        theirs = theirs.replace(num_labels=0)
    for name in real_differences(ours, theirs):
        args.findings.refusals.append(
            f"{name} is {show(getattr(ours, name))} by the {args.where} but "
            f"{show(getattr(theirs, name))} by {run_config.where}. "
            f"Say which with --set {name}=VALUE."
        )
