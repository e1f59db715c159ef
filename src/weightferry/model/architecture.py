"""An architecture: a sequence of blocks, built from a flat set of features."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from inspect import get_annotations
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from weightferry.model.blocks import (
    ADDITIONS,
    FEED_FORWARDS,
    FINAL_NORMS,
    KINDS,
    MIXERS,
    OUTSIDE_LAYERS,
    PREDICTION_INPUTS,
    PREDICTION_NORMS,
    TOWERS,
)
from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.blocks.base import Block, params_of
from weightferry.model.blocks.embedding import Embedding
from weightferry.model.blocks.experts import Experts
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.model.features import MOST_EXPERTS, ByLayer, Depth, Feature, HasBias, Layers
from weightferry.model.params import Param, Use, Weight
from weightferry.tensors import Shape

_REQUIRED: Any = msgspec.NODEFAULT


def _features_of(kind: type[Block]) -> Iterator[tuple[str, Feature]]:
    yield from kind.placed_by.items()
    types = ChainMap(*map(get_annotations, kind.__mro__))  # `get_type_hints` would slow start-up
    for name, default in kind.defaults().items():
        if default is _REQUIRED and kind.placed_by:  # a model without this block need not say
            yield name, Feature(types[name] | None, None)
        elif types[name] != ByLayer:
            yield name, Feature(types[name], default)
    yield from ((name, Feature(Layers, ())) for name in kind.layer_lists)


def _all_features() -> dict[str, Feature]:
    """Where several kinds have a feature, the first gives its type and its default."""
    features = {
        "num_hidden_layers": Feature(Depth, _REQUIRED),
        "mixer_only_layers": Feature(Layers, ()),
        "feed_forward_only_layers": Feature(Layers, ()),
    }
    for kind in KINDS:
        for name, feature in _features_of(kind):
            features.setdefault(name, feature)
    return features


_FEATURES = _all_features()
FEATURES = tuple(_FEATURES)
TYPES = {name: feature.type for name, feature in _FEATURES.items()}
DEFAULTS = {name: f.default for name, f in _FEATURES.items() if f.default is not _REQUIRED}
BIASES = tuple(name for name in FEATURES if TYPES[name] == HasBias)

if TYPE_CHECKING:

    class _Features(msgspec.Struct, frozen=True):
        def __getattr__(self, name: str) -> Any: ...

else:
    _Features = msgspec.defstruct(
        "_Features", [(name, *f) for name, f in _FEATURES.items()], frozen=True, kw_only=True
    )


class Placed(NamedTuple):
    """A block, and the number of the layer that it is in, if it is in one."""

    layer: int | None
    block: Block


class Architecture(_Features, frozen=True, kw_only=True, dict=True):
    """What a model computes, apart from the values of its weights.

    Its attributes are the features: every field of every kind of block, in one flat set, as configs
    have them and as `inspect` shows them. `blocks` is the model that they describe.
    """

    def __post_init__(self) -> None:
        if self.num_experts * self.num_hidden_layers > MOST_EXPERTS:
            raise ValueError(f"num_experts in all layers is past the limit of {MOST_EXPERTS:,}")
        _ = self.blocks  # each block checks its own settings

    def replace(self, **features: Any) -> "Architecture":
        """A copy with other values. Raises `ValueError` if they contradict the rest."""
        return Architecture(**self.features() | features)

    def features(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    @cached_property
    def blocks(self) -> tuple[Placed, ...]:
        """In the order of the forward pass, with prediction layers and towers at the end."""
        build = _Builder(self)
        layers = [build.layer(number) for number in range(self.num_hidden_layers)]
        placed = [Placed(None, build.block(Embedding))]
        placed += [Placed(n, block) for n, layer in enumerate(layers) for block in layer]
        last = *build.those_present(FINAL_NORMS)[:1], *build.those_present(OUTSIDE_LAYERS)
        placed += [Placed(None, block) for block in last]
        for number in self.prediction_layers:
            placed += [Placed(number, block) for block in build.prediction_layer()]
        return (*placed, *(Placed(None, block) for block in build.those_present(TOWERS)))

    @cached_property
    def kinds(self) -> frozenset[type[Block]]:
        return frozenset(type(block) for _, block in self.blocks)

    @property
    def prediction_layers(self) -> range:
        """Their numbers follow that of the last layer."""
        return range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)

    @property
    def has_tower(self) -> bool:
        return not self.kinds.isdisjoint(TOWERS)

    def shapes(self) -> dict[Weight, Shape]:
        """Every weight that the blocks have. A checkpoint is whole if it has exactly these."""
        found = {}
        for layer, block in self.blocks:
            for param in params_of(block):
                if not param.tied:
                    place = layer if param.layer is None else param.layer, param.expert
                    found[Weight(param.role, "weight", *place)] = param.shape
                    if param.bias:
                        found[Weight(param.role, "bias", *place)] = param.shape[:1]
        return found

    def param(self, weight: Weight) -> Param:
        return self._owners[weight.layer, weight.role][1]

    def use_of(self, weight: Weight) -> Use:
        """That of its `Param`, except that the bias of a matrix is never quantised."""
        use = self.param(weight).use
        return "plain" if use == "matrix" and weight.part != "weight" else use

    def block_of(self, weight: Weight) -> Block:
        return self._owners[weight.layer, weight.role][0]

    def has_place_for(self, weight: Weight) -> bool:
        return (weight.layer, weight.role) in self._owners

    @cached_property
    def _owners(self) -> dict[tuple[int | None, str], tuple[Block, Param]]:
        owners: dict[tuple[int | None, str], tuple[Block, Param]] = {}
        for layer, block in self.blocks:
            if isinstance(block, OpaqueTower):
                owners[layer, block.role] = block, Param(block.role, (), "plain")
            for param in _params_of_one_expert(block):
                owners[layer if param.layer is None else param.layer, param.role] = block, param
        return owners

    def has_experts(self, layer: int) -> bool:
        """A prediction layer counts as the decoder's last."""
        layer = min(layer, self.num_hidden_layers - 1)
        return layer not in self.mixer_only_layers and Experts.is_in(self, layer)

    @property
    def has_single_blocks(self) -> bool:
        """Whether each layer is a mixer or a feed-forward block, and not both."""
        single = len(self.mixer_only_layers) + len(self.feed_forward_only_layers)
        return bool(single == self.num_hidden_layers)

    @property
    def has_unlike_layers(self) -> bool:
        """Whether its layers have different kinds of block."""
        return bool(self.dense_layers or self.linear_attention_layers or self.has_single_blocks)

    def multiplier(self, name: str) -> float:
        """The value of a feature that weights can absorb, in the first block that has it."""
        return next(block.multiplier(name) for _, block in self.blocks if hasattr(block, name))

    @property
    def rotary_dim(self) -> int:
        """How many rows of an attention head RoPE rotates."""
        if self.qk_rope_head_dim is not None:
            return int(self.qk_rope_head_dim)
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def plain_attention_length(self) -> int | None:
        """Up to this many tokens, attention in chunks and its temperature make no difference."""
        limits = [self.attention_chunk_size] if self.attention_chunk_size else []
        if self.attn_temperature_floor and self.layers_without_rope:
            limits.append(self.attn_temperature_floor - 1)
        return min(limits, default=None)


class _Builder:
    """Makes blocks from features. Layers that are alike share one block."""

    def __init__(self, features: Architecture) -> None:
        self._features = features
        self._built: dict[tuple[type[Block], tuple[str, ...]], Block] = {}

    def layer(self, number: int) -> list[Block]:
        return [self.block(kind, self._lists(kind, number)) for kind in self._kinds(number)]

    def prediction_layer(self) -> list[Block]:
        """It has the decoder's last attention and last feed-forward block, and its additions."""
        last = self._features.num_hidden_layers - 1
        placed = [(kind, n) for n in range(last, -1, -1) for kind in self._kinds(n)]
        mixers = [(kind, n) for kind, n in placed if kind in MIXERS]
        attention = [(kind, n) for kind, n in mixers if issubclass(kind, AnyAttention)]
        feed_forwards = [(kind, n) for kind, n in placed if kind in FEED_FORWARDS]
        additions = [(kind, last) for kind in ADDITIONS if kind.is_in(self._features, last + 1)]
        blocks = self.those_present(PREDICTION_INPUTS)[:1]
        for kind, number in (*(attention or mixers)[:1], *feed_forwards[:1], *additions):
            lists = tuple(n for n in self._lists(kind, number) if n not in kind.decoder_only_lists)
            blocks.append(self.block(kind, lists))
        return [*blocks, *self.those_present(PREDICTION_NORMS)[:1]]

    def _kinds(self, number: int) -> Iterator[type[Block]]:
        features = self._features
        for kinds, without in (
            (MIXERS, features.feed_forward_only_layers),
            (FEED_FORWARDS, features.mixer_only_layers),
        ):
            if number not in without:
                yield from islice((kind for kind in kinds if kind.is_in(features, number)), 1)
        yield from (kind for kind in ADDITIONS if kind.is_in(features, number))

    def _lists(self, kind: type[Block], number: int) -> tuple[str, ...]:
        return tuple(name for name in kind.layer_lists if number in getattr(self._features, name))

    def those_present(self, kinds: Iterable[type[Block]]) -> list[Block]:
        return [self.block(kind) for kind in kinds if kind.is_in(self._features, None)]

    def block(self, kind: type[Block], lists: tuple[str, ...] = ()) -> Block:
        """`lists` are the lists of layers that its layer is on."""
        if (kind, lists) not in self._built:
            defaults = kind.defaults()
            values = {name: getattr(self._features, name) for name in defaults if name in TYPES}
            for name in lists:
                values |= kind.layer_lists[name]
            values = kind.in_layer(values, lists, self._features)
            if absent := [n for n, v in values.items() if v is None and defaults[n] is _REQUIRED]:
                raise ValueError(f"it has {kind.title} but no {' or '.join(absent)}")
            self._built[kind, lists] = kind(**values)
        return self._built[kind, lists]


@lru_cache(maxsize=64)
def _params_of_one_expert(block: Block) -> tuple[Param, ...]:
    return tuple(param for param in params_of(block) if not param.expert)
