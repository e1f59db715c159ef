"""What `--base` supplies because a run's settings have no way to state it.

A run that had the setting and left it off has stated it, so only absent keys count.
"""

from msgspec.structs import replace

from weightferry.dialects.megatron.blocks import experts, heads
from weightferry.dialects.megatron.names import PREDICTION, Name
from weightferry.dialects.megatron.settings import common, forks, no_effect, releases
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.dialects.megatron.source import overrides
from weightferry.errors import DamagedError, RefusedError, WeightferryError, show
from weightferry.mapping.settings import Fixed, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from weightferry.state_dict import StateDict

_GATED_NORM = "self_attention.out_norm.weight"
# With any one of these keys, `args` or a model config can state that kind of scaling.
_SCALING_KEYS = {
    LinearScaling: ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
    Llama3Scaling: ("use_rope_scaling", "rope_scaling", "scale_factor", "rope_scaling_type"),
    YarnScaling: ("yarn_original_max_position_embeddings", "rope_scaling_type"),
}


def builds_the_model(cfg: TypedConfig) -> bool:
    """Whether the run built its model from its Hugging Face config, and not from these `args`."""
    return not cfg.has_key("hidden_size") or releases.is_slime_with_bridge(cfg)


def whole(base: Architecture | None, cfg: TypedConfig, state: StateDict) -> Architecture:
    """The base as such a run stores it, with what the run's settings change in it."""
    if base is None:
        raise _no_base(cfg, state)
    if releases.is_slime_with_bridge(cfg):
        cfg = TypedConfig({}, cfg.where, cfg.findings, cfg.corrections)
    stored = state.tensors.keys() | state.shards.keys()
    features = base.features() | _overridden(base, cfg, state)
    # Megatron's delta net centres this norm like the others, unless ms-swift has built it.
    if any(name.endswith(_GATED_NORM) for name in stored) and not releases.is_built_by_swift(cfg):
        features["zero_centered_gated_norm"] = features["zero_centered_norms"]
    table = Table(
        Fixed(**features),
        heads.SETTINGS,
        forks.TRANSFORMERS_SCALING,
        Table(experts.SWITCHES, when="num_experts"),
        common.UNSUPPORTED,
        no_effect.ALL_OTHERS_STOP,
    )
    # A run may have left out the base's prediction layers.
    layers = {name.layer for name in map(Name.parse, stored) if name.stack == PREDICTION}
    a = table.architecture(_with_extra_scaling(cfg), vocab_size=1)
    return a.replace(num_nextn_predict_layers=len(layers))


def _no_base(cfg: TypedConfig, state: StateDict) -> WeightferryError:
    if releases.is_slime_with_bridge(cfg):
        return RefusedError(
            f"{cfg.where}: megatron_to_hf_mode is bridge, so the run built its model from "
            f"{show(cfg.raw('hf_checkpoint'))} and not from these settings. Pass --base with that "
            "model."
        )
    return DamagedError(
        state.where,
        f"it has neither args with the model's sizes nor a {RUN_CONFIG}, which describe it",
        "ms-swift 4 and verl save none: pass --base with the model that the run started from. "
        "Otherwise restore common.pt or that file.",
    )


def _overridden(base: Architecture, cfg: TypedConfig, state: StateDict) -> Values:
    if saved := state.configs.get(overrides.VERL_CONFIG):
        file = TypedConfig({}, saved.where, cfg.findings, cfg.corrections)
        return overrides.changes(base, overrides.of_verl(base, saved.values), file)
    fields = {key: value for key, value in _extra(cfg).items() if key != "rope_scaling"}
    return overrides.changes(base, fields, cfg) if fields else {}


def _extra(cfg: TypedConfig) -> Values:
    """ms-swift 4 lets a user change any field of the config that it derives from the base."""
    fields: Values = cfg.get("megatron_extra_kwargs", Values, {})
    return fields


def _with_extra_scaling(cfg: TypedConfig) -> TypedConfig:
    """That one field has transformers' spelling, as in the `args`."""
    return Overlay(cfg, {key: value for key, value in _extra(cfg).items() if key == "rope_scaling"})


def unstated(run: Architecture, base: Architecture, cfg: TypedConfig) -> Architecture:
    """The run's architecture, with the base's value for each feature that it cannot state."""
    values = Values()
    if run.positions == base.positions == "rope":
        if not _has_any(cfg, "rotary_base", *forks.BASE_KEYS):
            values["rope_theta"] = base.rope_theta
        values["rope_scaling"] = _scaling(run, base.rope_scaling, cfg)
    if not _has_any(cfg, "window_size", "sliding_window"):
        values["sliding_window"] = base.sliding_window
    same_window = values.get("sliding_window", run.sliding_window) == base.sliding_window
    same_depth = run.num_hidden_layers == base.num_hidden_layers
    if same_window and same_depth and not _has_any(cfg, "window_attn_skip_freq"):
        values["full_attention_layers"] = base.full_attention_layers

    taken = {
        name: value
        for name, value in values.items()
        if value != getattr(run, name) and name not in cfg.corrections.features
    }
    for name, value in taken.items():
        cfg.findings.note(
            f"Took {name} = {show(value)} from --base, since the run's settings cannot state it.",
            about=name,
        )
    return run.replace(**taken)


def _scaling(run: Architecture, theirs: RopeScaling | None, cfg: TypedConfig) -> RopeScaling | None:
    ours: RopeScaling | None = run.rope_scaling
    # ms-swift's `rope_scaling` can state every kind. A model config's is a switch for Llama 3's.
    states_all = cfg.has_key("rope_scaling") and not isinstance(cfg.raw("rope_scaling"), bool)
    if theirs is None or states_all or "rope_scaling_type" in cfg:
        return ours
    if ours is None:
        can_state = _has_any(cfg, *_SCALING_KEYS[type(theirs)]) or run.latent_attention
        return None if can_state else theirs
    if isinstance(ours, Llama3Scaling) and isinstance(theirs, Llama3Scaling):
        return ours if _has_any(cfg, "rope_scaling_factor", "scale_factor") else theirs
    if run.latent_attention and isinstance(ours, YarnScaling) and isinstance(theirs, YarnScaling):
        fields = ("beta_fast", "beta_slow", "original_max_position_embeddings")
        return replace(ours, **{f: getattr(theirs, f) for f in fields if not cfg.has_key(f)})
    return ours


def _has_any(cfg: TypedConfig, *keys: str) -> bool:
    return any(map(cfg.has_key, keys))
