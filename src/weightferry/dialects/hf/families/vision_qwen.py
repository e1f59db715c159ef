"""Qwen2.5-VL, and Qwen3-VL with experts and without."""

from collections.abc import Mapping, Sequence

from weightferry.dialects.hf import deepstack_tower
from weightferry.dialects.hf.blocks import LAYER, as_in_memory, mlp
from weightferry.dialects.hf.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from weightferry.dialects.hf.multimodal import EITHER_TIE, beside_language_model, with_tower
from weightferry.dialects.hf.rope import multimodal_rope, rope
from weightferry.mapping.rules import Fuse, Rule, Transpose, renamed_on_loading, under
from weightferry.mapping.settings import Fixed, Table
from weightferry.model import Architecture
from weightferry.tensors import Tensor

QWEN2_5_VL = with_tower(
    QWEN2,
    multimodal_rope(rope(1e6), (16, 24, 24), interleaved=False),
    EITHER_TIE,
    Fixed(tower="qwen2_5_vl_vision"),
    model_type="qwen2_5_vl",
    text_type="qwen2_5_vl_text",
    nests_text=False,
    causal_class="Qwen2_5_VLForConditionalGeneration",
    defaults=dict(QWEN2.defaults)
    | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_window_layers": 80},
    rules=[*renamed_on_loading(*QWEN2.rules), *as_in_memory(QWEN2.rules)],
    tower=("visual.",),
    admits=lambda a: a.tower is not None and a.head_dim * a.num_attention_heads == a.hidden_size,
)

_QWEN3 = Table(
    multimodal_rope(rope(5e5), (24, 20, 20), interleaved=True),
    Fixed(sliding_window=None, full_attention_layers=()),
)
_LENGTH = {"max_position_embeddings": 128000}

QWEN3_VL = with_tower(
    QWEN3,
    _QWEN3,
    deepstack_tower.settings("qwen3_vl", deepstack=True),
    model_type="qwen3_vl",
    text_type="qwen3_vl_text",
    causal_class="Qwen3VLForConditionalGeneration",
    defaults=dict(QWEN3.defaults) | _LENGTH,
    rules=[*beside_language_model(QWEN3.rules), *deepstack_tower.RULES],
    admits=lambda a: a.deepstack_vision is not None,
)


def _fused_experts(*steps: Transpose) -> list[Rule]:
    return as_in_memory(
        under(
            LAYER + "mlp.experts.",
            Rule("gate_up_proj", "expert_gate", "expert_up", via=[Fuse(), *steps]),
            Rule("down_proj", "expert_down", via=steps),
        )
    )


def _expert_rules(a: Architecture, stored: Mapping[str, Tensor]) -> Sequence[Rule]:
    """The releases store experts as [in, out], and transformers 5 saves a new model as [out, in].

    It tells the two apart by shape, and so takes a square matrix for [out, in].
    """
    hidden, width = a.hidden_size, a.moe_intermediate_size or 0
    as_held = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    # A square matrix shows nothing, but then the other one does.
    telling = "down_proj" if hidden == 2 * width else "gate_up_proj"
    found = next((t for name, t in stored.items() if name.endswith(f"experts.{telling}")), None)
    transposed = found.shape[1:] != as_held[telling] if found else hidden not in (width, 2 * width)
    return _fused_experts(Transpose()) if transposed else _fused_experts()


# ModelOpt's quantised releases have a tensor for each expert, with its number last.
_EXPERTS_APART = mlp(
    "mlp.experts.", "expert_", "gate_proj.{expert} up_proj.{expert} down_proj.{expert}"
)

QWEN3_VL_MOE = with_tower(
    QWEN3_MOE,
    _QWEN3,
    Fixed(norm_topk_prob=True),
    deepstack_tower.settings("qwen3_vl_moe", deepstack=True),
    model_type="qwen3_vl_moe",
    text_type="qwen3_vl_moe_text",
    causal_class="Qwen3VLMoeForConditionalGeneration",
    defaults=_LENGTH | {"num_key_value_heads": 16, "num_experts_per_tok": 4},
    rules=[*beside_language_model([*QWEN3_MOE.rules, *_EXPERTS_APART]), *deepstack_tower.RULES],
    layout_rules=_expert_rules,
    admits=lambda a: a.deepstack_vision is not None,
)

FAMILIES = [QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE]
