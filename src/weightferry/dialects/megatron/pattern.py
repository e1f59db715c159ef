"""`hybrid_layer_pattern`, which has a letter for each layer of megatron-core's hybrid model.

Such a layer has one block. So Bridge makes layers 2N and 2N+1 of a transformer's layer N.
"""

from collections.abc import Callable

from weightferry.dialects.megatron.names import DECODER, PREDICTION, Name
from weightferry.errors import DamagedError, show
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

KEY = "hybrid_layer_pattern"
MLP, EXPERTS = "-", "E"

_OF_PREDICTION = "mtp_hybrid_override_pattern"
_FINAL_NORMS = "decoder.final_layernorm.", "decoder.final_norm."
# The lists that have an entry for each layer. A feed-forward's layer has 0 in those of mixers.
_MIXER_LISTS = ("linear_attention_freq", "csa_compress_ratios")


def letters(cfg: TypedConfig) -> tuple[str, list[str]]:
    """Those of the decoder, and those of each prediction layer."""
    text = cfg.get(KEY, str) or cfg.get("hybrid_override_pattern", str, "")
    decoder, *predictions = text.replace("|", "").split("/")  # `|` ends a pipeline stage
    predictions = list(filter(None, predictions))
    stated, count = cfg.get(_OF_PREDICTION, str), cfg.get("mtp_num_layers", int, 0)
    if stated and not predictions:
        predictions = [stated] * min(count, 65)
    if decoder and cfg.get("num_layers", int, len(decoder)) != len(decoder):
        raise DamagedError(
            cfg.where,
            f"its layer pattern has {len(decoder)} layers, but num_layers is "
            f"{show(cfg.raw('num_layers'))}",
            cfg.way_out("Correct one with --set."),
        )
    return decoder, predictions


def as_plain(cfg: TypedConfig, of_letters: Callable[[str], Values]) -> Values:
    """The settings that differ in a plain model whose layers are the pairs of this pattern."""
    decoder, predictions = letters(cfg)
    mixers, feed_forwards = decoder[::2], decoder[1::2]
    paired = len(mixers) == len(feed_forwards) and set(feed_forwards) <= {MLP, EXPERTS}
    if not paired or {MLP, EXPERTS} & set(mixers):
        raise DamagedError(
            cfg.where, f"in its layer pattern {show(decoder)}, mixers and MLPs do not alternate"
        )
    if any(each[1:] != decoder[-1] for each in predictions):
        cfg.object_to(KEY, cfg.raw(KEY))
    lists = {key: cfg.get(key, list[int]) for key in _MIXER_LISTS if isinstance(cfg.raw(key), list)}
    return {
        **{key: entries[::2] for key, entries in lists.items()},
        "num_layers": len(mixers),
        "moe_layer_freq": [int(letter == EXPERTS) for letter in feed_forwards],
        "mtp_num_layers": len(predictions),
        "is_hybrid_model": None,
        KEY: None,
        **of_letters(mixers),
    }


def doubled(plain: Values, a: Architecture, letter: Callable[[Architecture, int], str]) -> Values:
    """The inverse of `as_plain`."""

    def pair(layer: int) -> str:
        return letter(a, layer) + (EXPERTS if a.has_experts(layer) else MLP)

    decoder = "".join(map(pair, range(a.num_hidden_layers)))
    predictions = list(map(pair, a.prediction_layers))
    lists = {key: plain[key] for key in _MIXER_LISTS if isinstance(plain.get(key), list)}
    return plain | {
        **{key: [n for entry in entries for n in (entry, 0)] for key, entries in lists.items()},
        "num_layers": len(decoder),
        "moe_layer_freq": [int(each == EXPERTS) for each in decoder],
        "is_hybrid_model": True,
        KEY: "/".join([decoder, *predictions]),
        _OF_PREDICTION: next(iter(predictions), None),
    }


def hybrid_name(text: str, *, pairs: bool) -> str:
    """A plain model's name as a hybrid one has it. With `pairs`, each layer becomes two."""
    name = Name.parse(text)
    if name.layer is None:
        return text.replace(*_FINAL_NORMS)
    second = name.in_experts or name.rest.startswith(("mlp", "pre_mlp", "post_mlp"))
    if name.stack == DECODER:
        return str(name._replace(layer=2 * name.layer + second)) if pairs else text
    if name.rest.startswith(("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")):
        return text
    stack = f"{PREDICTION}{name.layer}.mtp_model_layer.layers."
    return str(name._replace(stack=stack, layer=int(second)))


def plain_name(text: str, *, pairs: bool) -> str:
    """The inverse of `hybrid_name`. The format has taken the prediction layers' wrappers off."""
    name = Name.parse(text)
    if name.layer is None:
        return text.replace(*reversed(_FINAL_NORMS))
    return str(name._replace(layer=name.layer // 2)) if pairs and name.stack == DECODER else text
