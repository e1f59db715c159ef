"""The kinds of RoPE scaling, with transformers' names for their fields."""

import math
from typing import Annotated

from msgspec import Meta, Struct

_Positive = Annotated[float, Meta(gt=0)]


class _Scaling(Struct, frozen=True, tag_field="rope_type", omit_defaults=True):
    factor: _Positive


class LinearScaling(_Scaling, frozen=True, tag="linear"):
    pass


class Llama3Scaling(_Scaling, frozen=True, tag="llama3"):
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class YarnScaling(_Scaling, frozen=True, tag="yarn"):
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


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling
