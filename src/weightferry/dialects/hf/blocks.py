"""The settings and tensor names that most families give to each kind of block."""

import re
from collections.abc import Callable, Iterable

from weightferry.dialects.hf.spelling import OUTER
from weightferry.mapping.rules import Fuse, Rule, under
from weightferry.mapping.settings import Carry, Derived, Features, Spelling, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.base import Block
from weightferry.tensors import Shape, Tensor

LAYER = "model.layers.{layer}."

ACTIVATIONS = Spelling(
    str,
    {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu_new": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
        "relu": "relu",
        "relu2": "relu2",
    },
)

SIZES = Table(
    Carry("vocab_size"),
    Carry("hidden_size"),
    Carry("num_hidden_layers"),
    Carry("max_position_embeddings"),
    Carry("tie_word_embeddings"),
    Carry("num_attention_heads"),
    Carry("num_key_value_heads", default=lambda f: f["num_attention_heads"]),
    Carry("rms_norm_eps", "norm_eps", default=lambda f: 1e-6),
)
HEAD_DIM = Carry("head_dim", default=lambda f: f["hidden_size"] // f["num_attention_heads"])
HIDDEN_ACT = Carry("hidden_act", spelling=ACTIVATIONS)
DECODER = Table(SIZES, HEAD_DIM, Carry("intermediate_size"), HIDDEN_ACT)

ATTENTION_BIAS = Derived(
    lambda cfg, _: dict.fromkeys(
        ("qkv_bias", "attention_out_bias"), cfg.get("attention_bias", bool, False)
    ),
    lambda a: {"attention_bias": a.qkv_bias or a.attention_out_bias},
)


def heads_divide_width(a: Architecture) -> bool:
    """Some classes of transformers 5 check that, even where the config has a `head_dim`."""
    return bool(a.hidden_size % a.num_attention_heads == 0)


def _read_outer_tie(cfg: TypedConfig, features: Features) -> Values:
    tied = cfg.get(OUTER, Values, {}).get("tie_word_embeddings")
    return {} if tied is None else {"tie_word_embeddings": tied}


# In a multimodal config, transformers 5 goes by the key that is outside `text_config`.
OUTER_TIE = Derived(_read_outer_tie)


def layer_types(
    slides: Callable[[TypedConfig, int], bool], *, switch: str | None = None
) -> Derived:
    """A window on some layers. `slides` says on which, for a config without `layer_types`."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        window, types = cfg.get("sliding_window", int), features.per_layer("layer_types", str)
        if not window or (switch and not cfg.get(switch, bool)):
            return {}
        full = features.layers(
            lambda i: types[i] != "sliding_attention" if types else not slides(cfg, i)
        )
        return {"sliding_window": window, "full_attention_layers": full}

    def write(a: Architecture) -> Values:
        if switch and not a.sliding_window:
            return {switch: False}
        types = [
            "sliding_attention"
            if a.sliding_window and i not in a.full_attention_layers
            else "full_attention"
            for i in range(a.num_hidden_layers)
        ]
        values = {"sliding_window": a.sliding_window, "layer_types": types}
        return values | ({switch: True} if switch else {})

    return Derived(read, write)


def mlp(prefix: str, role: str = "", names: str = "gate_proj up_proj down_proj") -> list[Rule]:
    parts = zip(names.split(), ("gate", "up", "down"), strict=True)
    return [Rule(f"{LAYER}{prefix}{name}.*", role + part) for name, part in parts]


def name_in_memory(name: str) -> str:
    """The name that a multimodal model has in transformers' memory, and so in trainers' files."""
    return re.sub(r"^model\.", "model.language_model.", name)


def as_in_memory(rules: Iterable[Rule]) -> list[Rule]:
    return [rule.renamed(name_in_memory(rule.name)) for rule in rules]


class _QueryThenGate(Fuse):
    """A rule must name the optional gate first, but each head has it after its query."""

    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]:
        return super().apply(tensors[::-1], block) if len(tensors) > 1 else tensors

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        return super().undo(tensors, before, block)[::-1] if len(before) > 1 else tensors


HEAD_RULES = [
    Rule("lm_head.*", "head"),
    Rule("score.*", "score"),
    Rule("v_head.summary.*", "value"),
]

DECODER_RULES = [
    Rule("model.embed_tokens.*", "embedding"),
    *under(
        LAYER,
        Rule("input_layernorm.*", "attention_norm"),
        Rule(
            "self_attn.q_proj.*",
            "q_gate",
            "q",
            via=[_QueryThenGate(lambda block: block.num_attention_heads)],
        ),
        Rule("self_attn.k_proj.*", "k"),
        Rule("self_attn.v_proj.*", "v"),
        Rule("self_attn.q_norm.*", "q_norm"),
        Rule("self_attn.k_norm.*", "k_norm"),
        Rule("self_attn.q_norm.*", "q_all_norm"),
        Rule("self_attn.k_norm.*", "k_all_norm"),
        Rule("self_attn.sinks", "sinks"),
        Rule("self_attn.o_proj.*", "attention_out"),
        Rule("post_attention_layernorm.*", "mlp_norm"),
    ),
    *mlp("mlp."),
    Rule("model.norm.*", "final_norm"),
    *HEAD_RULES,
]

# For a family with norms after each branch. There, `post_attention_layernorm` is what it says.
POST_NORM_RULES = [
    *under(
        LAYER,
        Rule("post_attention_layernorm.*", "attention_out_norm"),
        Rule("pre_feedforward_layernorm.*", "mlp_norm"),
        Rule("post_feedforward_layernorm.*", "mlp_out_norm"),
    ),
    *(rule for rule in DECODER_RULES if rule.roles != ("mlp_norm",)),
]

EXPERT_RULES = [
    Rule(LAYER + "mlp.gate.*", "router"),
    *mlp("mlp.experts.{expert}.", "expert_"),
    # transformers 5 holds experts fused, and can save them so.
    Rule(LAYER + "mlp.experts.gate_up_proj", "expert_gate", "expert_up", via=[Fuse()]),
    Rule(LAYER + "mlp.experts.down_proj", "expert_down"),
]
