"""SmolLM3: Llama, with no RoPE in some layers."""

from weightferry.dialects.hf.blocks import ATTENTION_BIAS, DECODER, DECODER_RULES, layer_types
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.settings import Carry, Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size


def _lacks_rope(cfg: TypedConfig, layer: int) -> bool:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if has_rope := cfg.get("no_rope_layers", list[int]):
        return not has_rope[layer]
    return bool((layer + 1) % cfg.get("no_rope_layer_interval", Size, 4) == 0)


def _read_layers_without_rope(cfg: TypedConfig, features: Features) -> Values:
    features.per_layer("no_rope_layers", int)  # refuses a list of another length
    return {"layers_without_rope": features.layers(lambda layer: _lacks_rope(cfg, layer))}


def _write_layers_without_rope(a: Architecture) -> Values:
    layers = range(a.num_hidden_layers)
    return {"no_rope_layers": [int(layer not in a.layers_without_rope) for layer in layers]}


FAMILIES = [
    Family(
        model_type="smollm3",
        causal_class="SmolLM3ForCausalLM",
        bare_class="SmolLM3Model",
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
        },
        settings=[
            DECODER,
            rope(2_000_000.0),
            ATTENTION_BIAS,
            Carry("mlp_bias"),
            Derived(_read_layers_without_rope, _write_layers_without_rope),
            layer_types(_lacks_rope, switch="use_sliding_window"),
        ],
        rules=DECODER_RULES,
    )
]
