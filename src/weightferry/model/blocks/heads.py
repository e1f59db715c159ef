"""The heads, which turn the last hidden state into logits, scores or a value."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.base import Block
from weightferry.model.features import Count, Feature, HasBias, Positive, Size
from weightferry.model.params import Param


class LmHead(Block, frozen=True, kw_only=True):
    """Gives a logit for each token of the vocabulary."""

    title: ClassVar = "a language-model head"
    placed_by: ClassVar = {"has_head": Feature(bool, True)}  # false for a bare, untied LlamaModel

    vocab_size: Size
    tie_word_embeddings: bool = False
    logit_scale: Positive = 1.0
    final_logit_softcapping: Positive | None = None

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.has_head)

    def params(self) -> Iterator[Param]:
        tied, shape = self.tie_word_embeddings, (self.vocab_size, self.hidden_size)
        yield Param("head", shape, "vocabulary", tied=tied, absorbs=None if tied else "logit_scale")


class ScoreHead(Block, frozen=True, kw_only=True):
    """Gives a score for each label: the head of a classifier, a reward model or a critic."""

    title: ClassVar = "a score head"
    placed_by: ClassVar = {"num_labels": Feature(Count, 0)}

    num_labels: Size
    score_bias: HasBias = False
    score_each_token: bool = False  # otherwise a sequence has the scores of its last token

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.num_labels)

    def params(self) -> Iterator[Param]:
        yield Param("score", (self.num_labels, self.hidden_size), "plain", self.score_bias)


class ValueHead(Block, frozen=True, kw_only=True):
    """Gives one value for each token, beside the logits. TRL's PPO trains one."""

    title: ClassVar = "a value head"
    placed_by: ClassVar = {"value_head": Feature(bool, False)}

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.value_head)

    def params(self) -> Iterator[Param]:
        yield Param("value", (1, self.hidden_size), "plain", bias=True)


OUTSIDE_LAYERS = [LmHead, ScoreHead, ValueHead]
