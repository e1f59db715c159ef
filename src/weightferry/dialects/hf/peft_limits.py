"""What peft can put an adapter on, in the models that transformers 5 builds."""

from weightferry.model import Architecture, Weight
from weightferry.model.params import EMBEDDING

# transformers 5 stacks the experts and makes each router a module of its own. For these types, peft
# translates an adapter that was written for separate experts and a linear router.
TRANSLATED = frozenset(
    """
    deepseek_v3 deepseek_v32 ernie4_5_moe glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa kimi_k2
    minimax_m2 mixtral olmoe qwen2_moe qwen3_moe qwen3_next
    """.split()  # noqa: SIM905
)
# peft refuses this matrix, because Mamba's kernel reads it without calling its module.
REFUSED_ROLE = "mamba_out"
# The first release that scales an embedding's update as Gemma 3 scales the embedding itself.
SCALES_EMBEDDINGS_SINCE = (0, 18, 0)

_ROUTERS = ("gate", "router")
_GROUPED_ROLE = "out_groups"  # its module multiplies each group of heads by its own rows


def is_parameter(weight: Weight, name: str, *, is_translated: bool) -> bool:
    """Whether this single matrix has no plain linear module, so that peft must target it itself."""
    module, _, part = name.rpartition(".")
    is_router = weight.role == "router" and module.rpartition(".")[2] in _ROUTERS
    is_own = is_router and not is_translated
    return is_own or part != "weight" or weight.role == _GROUPED_ROLE


def has_scaled_module(weight: Weight, a: Architecture) -> bool:
    """Whether the embedding's own module scales it. In transformers 4, only Gemma 3's does."""
    return weight == EMBEDDING and a.embedding_scale != 1 and a.qk_norm and a.post_norms
