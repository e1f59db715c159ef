"""`hybrid_layer_pattern`, which has a letter for each layer of megatron-core's hybrid model.

Such a layer has one block, as those of Nemotron-H do. Of another model's layer N, Bridge makes the
pair of layers 2N and 2N+1.
"""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from weightferry.dialects.common import layer_pattern
from weightferry.dialects.common.layer_pattern import EXPERTS, MLP
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.errors import DamagedError, show
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

KEY = "hybrid_layer_pattern"

DELTA_NET = "G"

_OF_PREDICTION = "mtp_hybrid_override_pattern"
_MOST_STEPS = 65  # past the limit of the feature, which then refuses it
# The lists that have an entry for each layer. A feed-forward's layer has 0 in those of mixers.
_MIXER_LISTS = ("linear_attention_freq", "csa_compress_ratios")


def letters(cfg: TypedConfig) -> tuple[str, list[str]]:
    """Those of the decoder, and those of each prediction layer."""
    text = cfg.get(KEY, str) or cfg.get("hybrid_override_pattern", str, "")
    decoder, *predictions = text.replace("|", "").split("/")  # `|` ends a pipeline stage
    predictions = list(filter(None, predictions))
    stated, count = cfg.get(_OF_PREDICTION, str), cfg.get("mtp_num_layers", int)
    if stated:
        predictions = [stated] * min(len(predictions) if count is None else count, _MOST_STEPS)
    if cfg.get("mtp_use_repeated_layer", bool):  # one layer then serves for every step
        predictions = predictions[:1]
    if decoder and cfg.get("num_layers", int, len(decoder)) != len(decoder):
        raise DamagedError(
            cfg.where,
            f"its layer pattern has {len(decoder)} layers, but num_layers is "
            f"{show(cfg.raw('num_layers'))}",
            cfg.way_out("Correct one with --set."),
        )
    return decoder, predictions


def _read_single_blocks(cfg: TypedConfig, features: Features) -> Values:
    if not is_stated(cfg):
        return {}
    decoder, predictions = letters(cfg)
    cfg.raw("is_hybrid_model")
    if any(each != layer_pattern.of_prediction(decoder) for each in predictions):
        cfg.object_to(KEY, "/".join([decoder, *predictions]))
    values = layer_pattern.features_of(decoder, cfg, KEY)
    if EXPERTS not in decoder:
        values["num_experts"] = 0
    return values | {"num_nextn_predict_layers": len(predictions)}


def _write_single_blocks(a: Architecture) -> Values:
    if not a.has_single_blocks:
        return {}
    decoder = layer_pattern.letters_of(a)
    predictions = [layer_pattern.of_prediction(decoder)] * a.num_nextn_predict_layers
    return {KEY: "/".join([decoder, *predictions])}


SINGLE_BLOCKS = Derived(_read_single_blocks, _write_single_blocks)


def is_stated(cfg: TypedConfig) -> bool:
    return any([cfg.raw(KEY), cfg.raw("hybrid_override_pattern")])


def has_pairs(cfg: TypedConfig) -> bool:
    """For a plain class. A model without positions is Nemotron-H, which keeps its numbers."""
    if not is_stated(cfg) or cfg.raw("position_embedding_type") == "none":
        return False
    return bool(re.fullmatch(r"([G*][-E])+", letters(cfg)[0]))


def as_plain(cfg: TypedConfig, of_letters: Callable[[str], Values] = lambda _: {}) -> Values:
    """The settings that differ in a plain model whose layers are the pairs of this pattern."""
    decoder, predictions = letters(cfg)
    mixers, feed_forwards = decoder[::2], decoder[1::2]
    paired = len(mixers) == len(feed_forwards) and set(feed_forwards) <= {MLP, EXPERTS}
    if not paired or {MLP, EXPERTS} & set(mixers):
        raise DamagedError(
            cfg.where, f"in its layer pattern {show(decoder)}, mixers and MLPs do not alternate"
        )
    if any(each[1:] != decoder[-1:] or each[0] == DELTA_NET for each in predictions):
        cfg.object_to(KEY, cfg.raw(KEY))
    lists = {
        key: cfg.get(key, list[int], []) for key in _MIXER_LISTS if isinstance(cfg.raw(key), list)
    }
    return {
        **{key: entries[::2] for key, entries in lists.items()},
        "num_layers": len(mixers),
        "moe_layer_freq": [int(letter == EXPERTS) for letter in feed_forwards],
        "mtp_num_layers": len(predictions),
        "is_hybrid_model": None,
        KEY: None,
        "hybrid_override_pattern": None,
        **_of_delta_nets(mixers),
        **of_letters(mixers),
    }


def _of_delta_nets(mixers: str) -> Values:
    marks = [int(letter == DELTA_NET) for letter in mixers]
    stated = {"linear_attention_freq": marks, VARIANT: "gdn"}
    return stated if any(marks) else {}


def in_stages(text: str, depths: Sequence[int]) -> str:
    """A pattern with `|` between pipeline stages that have these numbers of layers."""
    decoder, slash, predictions = text.partition("/")
    stages = (decoder[start:end] for start, end in pairwise(accumulate(depths, initial=0)))
    return "|".join(stages) + slash + predictions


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
