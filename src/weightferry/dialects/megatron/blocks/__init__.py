"""What Megatron calls each kind of block: a module has that kind's settings and tensor names.

Each is found by itself. Its `LAYER_RULES` name the tensors within a layer, and its `RULES` any
others. The names are those of megatron-core's own layers, with one tensor for each expert.

Its list `LATER_SETTINGS` has settings that NeMo's megatron-core is too old for. They are read after
the others, from `args` and from Bridge's config. `LATER_ARGUMENTS` and `LATER_CONFIG` are for
those that only one of the two has.
"""

from weightferry.dialects.megatron.blocks import mlp
from weightferry.dialects.megatron.sharding import ShardedRule
from weightferry.mapping.rules import under
from weightferry.mapping.settings import Table
from weightferry.plugins import declared

# Every rule is read. A tensor with sections is written otherwise in torch_dist than in rank files.
_EVERY: list[ShardedRule] = [
    *declared(__name__, "RULES"),
    *under("decoder.layers.{layer}.", *declared(__name__, "LAYER_RULES")),
]
RULES = sorted(_EVERY, key=lambda rule: not rule.in_torch_dist)
RANK_RULES = [rule for rule in _EVERY if rule.in_rank_files]

_LATER = [mlp.SETTINGS, *declared(__name__, "LATER_SETTINGS")]
LATER_IN_ARGUMENTS = Table(*_LATER, *declared(__name__, "LATER_ARGUMENTS"))
LATER_IN_CONFIG = Table(*_LATER, *declared(__name__, "LATER_CONFIG"))
