"""The kinds of RoPE scaling, with transformers' names for their fields."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from weightferry.model.features import Positive


class _Scaling(Struct, frozen=True, tag_field="rope_type", omit_defaults=True):
    factor: Positive

    def has_no_effect(self) -> bool:
        return self.factor == 1


class LinearScaling(_Scaling, frozen=True, tag="linear"):
    """Divides every position by one factor."""


class Llama3Scaling(_Scaling, frozen=True, tag="llama3"):
    """Slows the low frequencies by a factor, and leaves the high ones."""

    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class YarnScaling(_Scaling, frozen=True, tag="yarn"):
    """YaRN: scales each frequency by its wavelength, and the attention's logits too."""

    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    # Three ways to state `amplitude`. Latent attention also scales its logits by the third.
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def gain(self, mscale: float) -> float:
        return 1.0 + 0.1 * mscale * math.log(max(self.factor, 1.0))

    @property
    def amplitude(self) -> float:
        """What the sines and cosines are multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1.0)


class LongRopeScaling(_Scaling, frozen=True, tag="longrope"):
    """Divides each frequency by its own factor: the long ones, past the original length."""

    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: float | None = None

    def has_no_effect(self) -> bool:
        return False


class ProportionalScaling(_Scaling, frozen=True, tag="proportional"):
    """Has the frequencies of a whole head, but turns only this share of them, the fastest."""

    partial_rotary_factor: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def has_no_effect(self) -> bool:
        return self.factor == self.partial_rotary_factor == 1


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | ProportionalScaling
