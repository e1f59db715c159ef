"""What `--base` supplies because a run's settings have no way to state it.

A run that had the setting and left it off has stated it, so only absent keys count.
"""

from msgspec.structs import replace

from weightferry.dialects.megatron.blocks import experts, heads
from weightferry.dialects.megatron.settings import common, forks, no_effect
from weightferry.errors import show
from weightferry.mapping.settings import Derived, Features, Fixed, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.unknown_settings import speaks_of_function
from weightferry.model import Architecture
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

# With any one of these keys, `args` or a model config can state that kind of scaling.
_SCALING_KEYS = {
    LinearScaling: ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
    Llama3Scaling: ("use_rope_scaling", "rope_scaling", "scale_factor", "rope_scaling_type"),
    YarnScaling: ("yarn_original_max_position_embeddings", "rope_scaling_type"),
}


def whole(base: Architecture, cfg: TypedConfig) -> Architecture:
    """For verl and ms-swift 4, which build the model from its Hugging Face config."""
    table = Table(
        Fixed(**base.features()),
        heads.SETTINGS,
        forks.TRANSFORMERS_SCALING,
        Derived(_check_overrides),
        Table(experts.SWITCHES, when="num_experts"),
        common.UNSUPPORTED,
        no_effect.ALL_OTHERS_STOP,
    )
    return table.architecture(cfg, vocab_size=1)


def _check_overrides(cfg: TypedConfig, features: Features) -> Values:
    """ms-swift 4 lets a user change any field of the config that it derives from the base."""
    overrides = cfg.raw("megatron_extra_kwargs")
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        if speaks_of_function(str(key)):
            cfg.object_to(key, value)
    return {}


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
