"""A model's parameters as transformers 5 holds them in memory, which is how an optimizer has them.

They differ from the stored tensors in two ways: experts are fused, and they have an order.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from weightferry.errors import RefusedError, show
from weightferry.tensors import Tensor, concat, stack

HEAD = "lm_head.weight"

_EXPERT = re.compile(r"(.+)\.(?:mlp|block_sparse_moe)\.experts\.(\d+)\.(\w+)\.weight")
# For each matrix of a stored expert: the fused parameter, and its place among those in that.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
_BUFFERS = (".e_score_correction_bias",)
# Trainer applies no weight decay to these.
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)|\.ln_\w\.")

# The modules of a model, in the order in which their parents register them.
_USUAL = """model embed_tokens layers norm lm_head score
    self_attn sinks q_proj k_proj v_proj q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa
    kv_a_layernorm kv_b_proj o_proj qkv_proj indexer wq_b wk q_norm k_norm weights_proj
    mlp feed_forward {moe} shared_expert shared_experts shared_expert_gate
    gate_proj up_proj gate_up_proj gate_up_proj_bias down_proj down_proj_bias
    input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm
    weight bias"""
_GPT2 = """transformer wte wpe h ln_f lm_head score ln_1 attn ln_2 mlp c_attn c_fc c_proj
    weight bias"""
ORDERS = {
    **dict.fromkeys(
        """deepseek_v3 deepseek_v32 exaone4 gemma gemma2 gemma3_text glm4_moe glm_moe_dsa granite
        llama llama4_text mistral olmo3 phi3 qwen2 qwen3 qwen3_moe smollm3""".split(),  # noqa: SIM905
        _USUAL.format(moe="experts gate router"),
    ),
    **dict.fromkeys(
        ("gpt_oss", "mixtral", "olmoe", "qwen2_moe"), _USUAL.format(moe="gate router experts")
    ),
    "gpt2": _GPT2,
}


def fused(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under their names in memory."""
    parts: dict[str, dict[int, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in stored.items():
        name, expert, place = _place_of(key)
        parts[name][expert][place] = tensor
    return {
        name: experts[-1][0]
        if -1 in experts
        else stack([concat([t for _, t in sorted(experts[e].items())]) for e in sorted(experts)])
        for name, experts in parts.items()
    }


def name_in_memory(key: str) -> str:
    return _place_of(key)[0]


def as_stored(
    tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor], where: object
) -> dict[str, Tensor]:
    """An optimizer's tensors under the names of the stored weights."""
    found, used = {}, set()
    for key, weight in weights.items():
        name, expert, place = (key, -1, 0) if key in tensors else _place_of(key)
        if (tensor := tensors.get(name)) is None:
            continue
        if expert >= 0:
            rows, shape = weight.shape[0], tensor.shape
            if len(shape) != 3 or expert >= shape[0] or (place + 1) * rows > shape[1]:
                raise RefusedError(f"{where}: the optimizer's {name} does not hold {key}.")
            tensor = tensor.narrow(0, expert, 1).reshape(shape[1:]).narrow(0, place * rows, rows)
        found[key] = tensor
        used.add(name)
    if unknown := tensors.keys() - used:
        raise RefusedError(f"{where}: the optimizer has state for {min(unknown)}, but no weight.")
    return found


def in_order(names: Iterable[str], model_type: object, where: object) -> list[str]:
    """The parameters among these names in memory, as `named_parameters` lists them."""
    words = ORDERS.get(str(model_type), "").split()

    def places(name: str) -> list[int]:
        parts = name.split(".")
        if not all(part.isdecimal() or part in words for part in parts):
            raise RefusedError(
                f"{where}: Trainer numbers the parameters in its optimizer.pt, and weightferry "
                f"does not know the place of {name} in a model of the type {show(model_type)}."
            )
        return [int(part) if part.isdecimal() else words.index(part) for part in parts]

    return sorted(filter(is_parameter, names), key=places)


def is_parameter(name: str) -> bool:
    return not name.endswith(_BUFFERS)


def in_groups(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Trainer's two groups: the parameters with weight decay, and those without."""
    is_decayed = {name: not _NOT_DECAYED.search(name.lower()) for name in names}
    return [n for n in names if is_decayed[n]], [n for n in names if not is_decayed[n]]


def _place_of(key: str) -> tuple[str, int, int]:
    """A stored tensor's name in memory, its expert or else -1, and its place in a fused matrix."""
    if (match := _EXPERT.fullmatch(key)) and match[3] in _FUSED:
        name, place = _FUSED[match[3]]
        return f"{match[1]}.mlp.experts.{name}", int(match[2]), place
    return key.replace(".block_sparse_moe.", ".mlp."), -1, 0
