"""What Megatron calls each kind of block: a module has that kind's settings and tensor names.

Each is found by itself. Its `LAYER_RULES` name the tensors within a layer, and its `RULES` any
others. The names are those of megatron-core's own layers, with one tensor for each expert.
"""

from weightferry.dialects.megatron.sharding import ShardedRule
from weightferry.mapping.rules import under
from weightferry.plugins import declared

RULES: list[ShardedRule] = [
    *declared(__name__, "RULES"),
    *under("decoder.layers.{layer}.", *declared(__name__, "LAYER_RULES")),
]
