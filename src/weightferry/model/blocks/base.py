"""What every kind of block has in common."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import NODEFAULT, Meta, Struct
from msgspec.structs import replace

from weightferry.model.features import Count, Feature, Positive, Size
from weightferry.model.params import Param


class Block(Struct, frozen=True, kw_only=True):
    """One part of a model: its settings, and the weights that follow from them.

    Each field is a feature, and has transformers' name where there is one, because users type it
    after `--set` and `--accept`. The defaults describe Llama. `__post_init__` raises `ValueError`
    for settings that contradict each other.
    """

    title: ClassVar[str]  # what a message calls it, as in "it has no place for ..."
    # The features that decide whether a model or a layer has this block. `is_in` reads them.
    placed_by: ClassVar[Mapping[str, Feature]] = {}
    # Features that list layers, and the fields that the block has otherwise in those layers.
    layer_lists: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Those of `layer_lists` that a prediction layer does not take over from the decoder's last.
    decoder_only_lists: ClassVar[tuple[str, ...]] = ()
    # Fields that `in_layer` may set, and the features that it takes their values from.
    also_set_by: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    hidden_size: Size

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        """Whether a model has this block in `layer`, or outside its layers if that is None."""
        return True

    @classmethod
    def in_layer(
        cls, values: dict[str, Any], lists: tuple[str, ...], features: Any
    ) -> dict[str, Any]:
        """The fields of the block in a layer that is on these `layer_lists`.

        This is for a field whose value in some layers is that of another feature.
        """
        return values

    def slot(self) -> object:
        """Equal for kinds that take each other's place, as experts take that of an MLP."""
        return type(self)

    def params(self) -> Iterator[Param]:
        """The block's weights, in the order in which its forward pass uses them."""
        raise NotImplementedError

    def in_effect(self, length: int) -> Self:
        """The block in a form that is equal for all blocks that compute the same.

        A field that changes nothing on up to `length` tokens gets its default. Any field that this
        leaves alone counts as a real difference, so forgetting one here is safe.
        """
        return self

    @property
    def can_reorder_rope(self) -> bool:
        """Whether reordering the rows that `Param.rope` marks makes up for another RoPE layout."""
        return True

    def multiplier(self, name: str) -> float:
        """The value of a field that a `Param` absorbs."""
        return float(getattr(self, name))

    def roles_absorbing(self, multiplier: str) -> set[str]:
        return {param.role for param in params_of(self) if param.absorbs == multiplier}

    @classmethod
    @cache
    def defaults(cls) -> Mapping[str, Any]:
        """Every field, with `msgspec.NODEFAULT` for one that must be given."""
        last_first = zip_longest(
            cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1], fillvalue=NODEFAULT
        )
        return dict(reversed(list(last_first)))

    def _with_defaults(self, *names: str) -> Self:
        return replace(self, **{name: self.defaults()[name] for name in names})


class Normed(Block, frozen=True, kw_only=True):
    """A block that has norms."""

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[float, Meta(ge=0)]
    zero_centered_norms: bool = False  # the gain is one plus the weight

    def _norm(self, role: str, size: int | None = None) -> Param:
        return Param(
            role,
            (size or self.hidden_size,),
            "plain",
            bias=self.norm == "layer",
            gain="zero_centered" if self.zero_centered_norms else "plain",
        )


class MultimodalRope(Block, frozen=True, kw_only=True):
    """A block that knows how RoPE divides its frequencies among time, height and width.

    A token of text has the same position on all three axes, so only a tower makes this matter.
    """

    mrope_section: tuple[Count, ...] | None = None  # the number of frequencies of each axis
    mrope_interleaved: bool = False  # the axes take turns, where otherwise each has one run


class Residual(Normed, frozen=True, kw_only=True):
    """One residual branch of a layer: a norm, and something whose output is added to its input."""

    norm_roles: ClassVar[tuple[str, str]]  # of the norms before and after the branch

    pre_norms: bool = True  # the input is normed
    post_norms: bool = False  # the output is normed too
    residual_scale: Positive = 1.0  # multiplies the output

    def slot(self) -> object:
        return self.norm_roles

    def params(self) -> Iterator[Param]:
        before, after = self.norm_roles
        if self.pre_norms:
            yield self._norm(before)
        yield from self._branch()
        if self.post_norms:
            yield self._norm(after)

    def _branch(self) -> Iterator[Param]:
        raise NotImplementedError

    def _output(self, role: str, width: int, *, bias: bool) -> Param:
        """The branch's last matrix. A norm after it cancels a scale in it, but for its epsilon."""
        normed = "post_norm_eps" if self.norm_eps else None
        absorbs = normed if self.post_norms else "residual_scale"
        return Param(role, (self.hidden_size, width), "matrix", bias, absorbs=absorbs)

    def multiplier(self, name: str) -> float:
        """Dividing a norm's epsilon by k * k does the same as multiplying its input by k."""
        if name == "post_norm_eps":
            return float((getattr(self, name) or self.norm_eps) ** -0.5)
        return super().multiplier(name)

    def in_effect(self, length: int) -> Self:
        if "post_norm_eps" not in self.defaults():  # only some kinds of block have it
            return self
        own = getattr(self, "post_norm_eps", None) or self.norm_eps
        return replace(self, post_norm_eps=own if self.post_norms else None)


@lru_cache(maxsize=64)
def params_of(block: Block) -> tuple[Param, ...]:
    """`block.params()`, worked out once for all the layers that have this block."""
    return tuple(block.params())
