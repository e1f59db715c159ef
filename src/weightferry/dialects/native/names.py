"""The tensor names of Meta's Llama code, with the additions of Mistral and torchtitan."""

from weightferry.mapping.rules import Fuse, Rule, key_value_heads, under
from weightferry.mapping.wrappers import unwrapped

EMBEDDING = "tok_embeddings.weight"
HEADS = ("output.weight", "lm_head.weight")  # torchtitan has had the second name since 0.3
LAYER = "layers.{layer}."
# What the models compute again as they are built, and what only counts tokens in training.
BUFFERS = ("rope.freqs", "freqs_cis", "rope_cache", "tokens_per_expert", "tokens_per_expert_E")


def plain(key: str) -> str:
    """A key of torchtitan's without wrappers, and without the prefix of its first releases."""
    return unwrapped(key).removeprefix("model.")


def _mlp(name: str, role: str = "") -> list[Rule]:
    parts = {"w1": "gate", "w3": "up", "w2": "down"}
    return [Rule(name.replace("wN", matrix), role + part) for matrix, part in parts.items()]


_QKV = [Rule("wq.weight", "q"), Rule("wk.weight", "k"), Rule("wv.weight", "v")]
_FUSED_QKV = Rule("wqkv.weight", "q", "k", "v", via=[Fuse(groups=key_value_heads)])

RULES = [
    Rule(EMBEDDING, "embedding"),
    *under(
        LAYER,
        Rule("attention_norm.weight", "attention_norm"),
        *under("attention.", *_QKV),
        *under("attention.qkv_linear.", *_QKV, _FUSED_QKV),  # since torchtitan 0.3
        Rule("attention.q_norm.weight", "q_norm"),
        Rule("attention.k_norm.weight", "k_norm"),
        Rule("attention.wo.weight", "attention_out"),
        Rule("ffn_norm.weight", "mlp_norm"),
        *_mlp("feed_forward.wN.weight"),
        # Mixtral has a module for each expert.
        Rule("feed_forward.gate.weight", "router"),
        *_mlp("feed_forward.experts.{expert}.wN.weight", "expert_"),
        # torchtitan stacks them, and since 0.3 names their axes.
        Rule("moe.router.gate.weight", "router"),
        *_mlp("moe.experts.wN", "expert_"),
        Rule("moe.routed_experts.inner_experts.w1_EFD", "expert_gate"),
        Rule("moe.routed_experts.inner_experts.w3_EFD", "expert_up"),
        Rule("moe.routed_experts.inner_experts.w2_EDF", "expert_down"),
    ),
    Rule("norm.weight", "final_norm"),
    *(Rule(name, "head") for name in HEADS),
]
