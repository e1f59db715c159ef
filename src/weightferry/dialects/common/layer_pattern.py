"""The pattern of a model whose layers are single blocks. It has one letter for each layer."""

from weightferry.errors import DamagedError, show
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import MOST_LAYERS, Layers

MAMBA, ATTENTION, MLP, EXPERTS = "M", "*", "-", "E"
MIXERS, FEED_FORWARDS = MAMBA + ATTENTION, MLP + EXPERTS


def features_of(letters: str, cfg: TypedConfig, key: str) -> Values:
    """`key` is the setting that the letters came from."""
    if len(letters) > MOST_LAYERS or not set(letters) <= set(MIXERS + FEED_FORWARDS):
        raise DamagedError(
            cfg.where,
            f"its layers are {show(letters)}, but weightferry knows up to {MOST_LAYERS:,} of the "
            f"kinds {MIXERS}{FEED_FORWARDS}",
            cfg.way_out(f"If that is a mistake, correct it with --set {key}=VALUE."),
        )

    def layers(wanted: str) -> Layers:
        return tuple(layer for layer, letter in enumerate(letters) if letter in wanted)

    return {
        "num_hidden_layers": len(letters),
        "mixer_only_layers": layers(MIXERS),
        "feed_forward_only_layers": layers(FEED_FORWARDS),
        "mamba_layers": layers(MAMBA),
        "dense_layers": layers(MLP) if EXPERTS in letters else (),
    }


def letters_of(a: Architecture) -> str:
    letters = dict.fromkeys(range(a.num_hidden_layers), ATTENTION)
    letters |= dict.fromkeys(a.mamba_layers, MAMBA)
    letters |= {n: EXPERTS if a.has_experts(n) else MLP for n in a.feed_forward_only_layers}
    return "".join(letters[layer] for layer in range(a.num_hidden_layers))


def of_prediction(letters: str) -> str:
    """A prediction layer has attention, and then the decoder's last kind of feed-forward."""
    return ATTENTION + next((letter for letter in letters[::-1] if letter in FEED_FORWARDS), "")
