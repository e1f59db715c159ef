"""Qwen4's embeddings of hashed n-grams, which some layers add to their residual streams."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from math import isqrt
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from weightferry.model.blocks.base import Normed
from weightferry.model.features import Feature, Layers, Size
from weightferry.model.params import Param
from weightferry.units import round_up

_MOST_TABLES = 1024  # in all layers together, since the size of each takes a search for a prime


class NgramEmbeddings(Normed, frozen=True, kw_only=True):
    """One block stands for all those layers, because each has a table of another size."""

    title: ClassVar = "n-gram embeddings"
    placed_by: ClassVar = {"ngram_layers": Feature(Layers, ())}

    ngram_layers: Layers
    ngram_eos_token_id: Annotated[int, Meta(ge=0)]  # no n-gram reaches back past this token
    ple_embed_dim: Size
    ple_conv_kernel_size: Size = 4
    ngram_size: Annotated[int, Meta(ge=2)] = 3
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Annotated[int, Meta(ge=2, lt=2**31)] = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    ngram_seed: int = 1234
    hc_mult: Size = 4  # the number of streams

    def __post_init__(self) -> None:
        if not self._heads or self.ple_embed_dim % self._heads:
            raise ValueError(f"its {self._heads} n-gram heads do not divide ple_embed_dim")
        if self._heads * len(self.ngram_layers) > _MOST_TABLES:
            raise ValueError(f"its n-gram heads are past the limit of {_MOST_TABLES:,}")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.ngram_layers)

    @property
    def _heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    def params(self) -> Iterator[Param]:
        # The heads of all layers take the successive primes from the base as their sizes.
        size, multiple = self.ngram_vocab_size_base - 1, self.make_ngram_vocab_size_divisible_by
        for layer in self.ngram_layers:
            rows = 0
            for _ in range(self._heads):
                size = _prime_after(size)
                rows += size
            for param in self._of_one_layer(round_up(rows, multiple)):
                yield param._replace(layer=layer)

    def _of_one_layer(self, rows: int) -> Iterator[Param]:
        width = self.hc_mult * self.hidden_size
        yield Param("ngram_multipliers", (self.ngram_size,), "exact")
        yield Param("ngram_head_sizes", (self._heads,), "exact")
        yield Param("ngram_head_offsets", (self._heads,), "exact")
        yield Param("ngram_table", (rows, self.ple_embed_dim // self._heads), "plain")
        yield Param("ngram_key", (width, self.ple_embed_dim), "plain")
        yield Param("ngram_value", (self.hidden_size, self.ple_embed_dim), "plain")
        yield from (self._norm(f"ngram_{part}_norm", width) for part in ("key", "query", "conv"))
        yield Param("ngram_conv", (width, 1, self.ple_conv_kernel_size), "plain")


@cache
def _prime_after(number: int) -> int:
    return next(n for n in count(number + 1) if all(n % d for d in range(2, isqrt(n) + 1)))


OUTSIDE_LAYERS = [NgramEmbeddings]
