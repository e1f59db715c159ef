"""What `--base` supplies because a run's settings have no way to state it.

A run that had the setting and left it off has stated it, so only absent keys count.
"""

from msgspec.structs import asdict, replace

from weightferry.formats.megatron import forks, no_effect, settings
from weightferry.model import Architecture
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from weightferry.model.settings import Derived, Features, Fixed, Table, Values
from weightferry.model.stated import Stated, show
from weightferry.model.unknown_settings import speaks_of_function

# With any one of these keys, `args` or a model config can state that kind of scaling.
_SCALING_KEYS = {
    LinearScaling: ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
    Llama3Scaling: ("use_rope_scaling", "rope_scaling", "scale_factor", "rope_scaling_type"),
    YarnScaling: ("yarn_original_max_position_embeddings", "rope_scaling_type"),
}


def whole(base: Architecture, stated: Stated) -> Architecture:
    """For verl and ms-swift 4, which build the model from its Hugging Face config."""
    table = Table(
        Fixed(**asdict(base)),
        forks.TRANSFORMERS_SCALING,
        Derived(_check_overrides),
        Table(settings.EXPERT_SWITCHES, when="num_experts"),
        settings.UNSUPPORTED,
        no_effect.ALL_OTHERS_STOP,
    )
    return table.architecture(stated, vocab_size=1)


def _check_overrides(stated: Stated, features: Features) -> Values:
    """ms-swift 4 lets a user change any field of the config that it derives from the base."""
    overrides = stated.raw("megatron_extra_kwargs")
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        if speaks_of_function(str(key)):
            stated.object_to(key, value)
    return {}


def unstated(run: Architecture, base: Architecture, stated: Stated) -> Architecture:
    """The run's architecture, with the base's value for each feature that it cannot state."""
    values = Values()
    if run.positions == base.positions == "rope":
        if not _has_any(stated, "rotary_base", *forks.BASE_KEYS):
            values["rope_theta"] = base.rope_theta
        values["rope_scaling"] = _scaling(run, base.rope_scaling, stated)
    if not _has_any(stated, "window_size", "sliding_window"):
        values["sliding_window"] = base.sliding_window
    same_window = values.get("sliding_window", run.sliding_window) == base.sliding_window
    same_depth = run.num_hidden_layers == base.num_hidden_layers
    if same_window and same_depth and not _has_any(stated, "window_attn_skip_freq"):
        values["full_attention_layers"] = base.full_attention_layers

    taken = {
        name: value
        for name, value in values.items()
        if value != getattr(run, name) and name not in stated.corrections.features
    }
    for name, value in taken.items():
        stated.findings.note(
            f"Took {name} = {show(value)} from --base, since the run's settings cannot state it.",
            about=name,
        )
    return replace(run, **taken)


def _scaling(run: Architecture, theirs: RopeScaling | None, stated: Stated) -> RopeScaling | None:
    ours = run.rope_scaling
    # ms-swift's `rope_scaling` can state every kind. A model config's is a switch for Llama 3's.
    states_all = stated.has_key("rope_scaling") and not isinstance(stated.raw("rope_scaling"), bool)
    if theirs is None or states_all or "rope_scaling_type" in stated:
        return ours
    if ours is None:
        can_state = _has_any(stated, *_SCALING_KEYS[type(theirs)]) or run.latent_attention
        return None if can_state else theirs
    if isinstance(ours, Llama3Scaling) and isinstance(theirs, Llama3Scaling):
        return ours if _has_any(stated, "rope_scaling_factor", "scale_factor") else theirs
    if run.latent_attention and isinstance(ours, YarnScaling) and isinstance(theirs, YarnScaling):
        fields = ("beta_fast", "beta_slow", "original_max_position_embeddings")
        return replace(ours, **{f: getattr(theirs, f) for f in fields if not stated.has_key(f)})
    return ours


def _has_any(stated: Stated, *keys: str) -> bool:
    return any(map(stated.has_key, keys))
