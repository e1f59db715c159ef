"""GPT-2, and the models that use its class, such as Cerebras-GPT."""

from weightferry.dialects.hf.blocks import ACTIVATIONS, HEAD_RULES, heads_divide_width
from weightferry.dialects.hf.family import SEQUENCE, TOKEN, Family
from weightferry.mapping.rules import Fuse, Rule, Transpose, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Spelling, Switch, Values
from weightferry.mapping.typed_config import TypedConfig

_ACTIVATIONS = Spelling(str, {"gelu_new": "gelu_tanh", **ACTIVATIONS.meanings})


def _read_attention(cfg: TypedConfig, features: Features) -> Values:
    heads = features["num_attention_heads"]
    sizes = {"num_key_value_heads": heads, "head_dim": features["hidden_size"] // heads}
    return sizes | {"attention_scale": None if cfg.get("scale_attn_weights", bool, True) else 1.0}


GPT2 = Family(
    model_type="gpt2",
    causal_class="GPT2LMHeadModel",
    bare_class="GPT2Model",
    defaults={"activation_function": "gelu_new", "tie_word_embeddings": True},
    settings=[
        *map(Carry, ("vocab_size", "tie_word_embeddings")),
        Carry("n_embd", "hidden_size", also=["hidden_size"]),
        Carry("n_layer", "num_hidden_layers", also=["num_hidden_layers"]),
        Carry("n_head", "num_attention_heads", also=["num_attention_heads"]),
        Carry("n_positions", "max_position_embeddings", also=["max_position_embeddings"]),
        Carry("n_inner", "intermediate_size", default=lambda f: 4 * f["hidden_size"]),
        Carry("layer_norm_epsilon", "norm_eps", default=lambda f: 1e-5),
        Carry("activation_function", "hidden_act", spelling=_ACTIVATIONS),
        Derived(_read_attention, lambda a: {"scale_attn_weights": a.attention_scale != 1}),
        Fixed(positions="learned", norm="layer", gated_mlp=False),
        Fixed(qkv_bias=True, attention_out_bias=True, mlp_bias=True),
        Switch("scale_attn_by_inverse_layer_idx", False),
        Switch("add_cross_attention", False),
    ],
    rules=[
        Rule("transformer.wte.*", "embedding"),
        Rule("transformer.wpe.*", "positions"),
        *under(
            "transformer.h.{layer}.",
            Rule("ln_1.*", "attention_norm"),
            Rule("attn.c_attn.*", "q", "k", "v", via=[Fuse(), Transpose()]),
            Rule("attn.c_proj.*", "attention_out", via=[Transpose()]),
            Rule("ln_2.*", "mlp_norm"),
            Rule("mlp.c_fc.*", "up", via=[Transpose()]),
            Rule("mlp.c_proj.*", "down", via=[Transpose()]),
        ),
        Rule("transformer.ln_f.*", "final_norm"),
        *HEAD_RULES,
        Rule("classifier.*", "score"),
    ],
    classifiers={SEQUENCE: "score", TOKEN: "classifier"},
    prefix="transformer.",
    buffers=("*.attn.bias", "*.attn.masked_bias"),  # the causal mask
    admits=heads_divide_width,
)
FAMILIES = [GPT2]
