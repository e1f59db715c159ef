"""The names of the tensors and settings of Qwen4 that Megatron-Bridge keeps from transformers."""

from weightferry.mapping.settings import Carry, Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig

_LAYERS = "ple_layer_ids"


def of_streams(**prefixes: str) -> dict[str, str]:
    """The role of each name. `prefixes` has that of the module in each place, such as `mlp`."""
    parts = {
        "hc_norm": "mix_norm",
        "input_mix_weight_down": "mix_down",
        "input_mix_weight_up": "mix_up",
        "block_inject_weight": "inject",
    }
    return {
        f"{prefix}{name}.*": f"{place}_{role}"
        for place, prefix in prefixes.items()
        for name, role in parts.items()
        if role != "inject" or place in ("attention", "mlp")
    }


def of_indexer(prefix: str) -> dict[str, str]:
    return {
        f"{prefix}index_qk_proj.*": "block_index_qk",
        f"{prefix}q_layernorm.*": "block_index_q_norm",
        f"{prefix}k_layernorm.*": "block_index_k_norm",
    }


def of_ngrams(prefix: str) -> dict[str, str]:
    return {
        f"{prefix}ple_embedding.layer_multipliers": "ngram_multipliers",
        f"{prefix}ple_embedding.ngram_heads_vocab_sizes": "ngram_head_sizes",
        f"{prefix}ple_embedding.ngram_heads_offsets": "ngram_head_offsets",
        f"{prefix}ple_embedding.ngram_embedding.*": "ngram_table",
        f"{prefix}key_proj.*": "ngram_key",
        f"{prefix}value_proj.*": "ngram_value",
        **{f"{prefix}norm_{part}.*": f"ngram_{part}_norm" for part in ("key", "query", "conv")},
        f"{prefix}conv1d.*": "ngram_conv",
    }


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    """Configs count these layers from one."""
    stated = cfg.get(_LAYERS, list[int], [])
    layers = features.layers(lambda layer: layer + 1 in stated)
    if [layer + 1 for layer in layers] != stated:
        cfg.object_to(_LAYERS, stated)
    return {"ngram_layers": layers}


NGRAM_LAYERS = Derived(_read_layers, lambda a: {_LAYERS: [n + 1 for n in a.ngram_layers]})
NGRAM_WIDTH = Carry("ple_embed_dim", default=lambda features: features["hidden_size"])
