"""How many vocabulary rows Megatron's model has, and so how many a checkpoint must store."""

from weightferry.model import Architecture, Model, Weight
from weightferry.tensors.padding import Padded
from weightferry.units import round_up

MULTIPLE = 128  # the default of --make-vocab-size-divisible-by
_WIDEST_TP = 128


def rows_at(vocab_size: int, tp: int) -> int:
    return round_up(vocab_size, MULTIPLE * tp)


def most_padded_tp(vocab_size: int, heads: int) -> int:
    """Of the tensor parallel sizes that divide the heads, the one that needs the most rows."""
    sizes = (tp for tp in range(1, _WIDEST_TP + 1) if heads % tp == 0)
    return max(sizes, key=lambda tp: rows_at(vocab_size, tp))


def rows_for_any_tp(a: Architecture) -> int:
    """The loader of torch_dist skips rows that it does not need, and takes missing ones as zero."""
    return rows_at(a.vocab_size, most_padded_tp(a.vocab_size, a.num_attention_heads))


def true_size(model: Model) -> int:
    """The vocabulary of a model before it was fitted to the target."""
    embedding = model.weights[Weight("embedding")]
    return embedding.real_rows if isinstance(embedding, Padded) else embedding.shape[0]
