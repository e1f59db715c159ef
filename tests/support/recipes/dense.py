"""Recipes of the dense families whose layers differ from one another, or from Llama's in norms."""

from support.sizes import YARN

_WINDOW = {"sliding_window": 5}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _WINDOW | {
    "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
    # Its attention logits are not scaled, so with some sizes float32 alone rounds by 1e-5.
    "head_dim": 6,
    "global_head_dim": 12,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 700.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.7},
    },
}

RECIPES = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 3}),
    "smollm3_windows": (
        "smollm3",
        _WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1, 1, 0]},
    ),
}

BRIDGE_RECIPES = {
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 5, "query_pre_attn_scalar": 16}),
    "gemma3_irregular": (
        "gemma3_text",
        _WINDOW | {"layer_types": [_FULL, _SLIDING, _SLIDING, _FULL], "query_pre_attn_scalar": 16},
    ),
    # As E4B. transformers saves no weights for the keys and values that a layer borrows.
    "gemma4_shared": (
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 101},
    ),
    "olmo3": ("olmo3", _WINDOW | {"rope_theta": 5e5}),
    "exaone4_full": ("exaone4", {"sliding_window": None, "layer_types": [_FULL] * 4}),
}

MORE_RECIPES = {
    "olmo3_yarn": ("olmo3", _WINDOW | {"rope_scaling": YARN}),
    "phi3_longrope": (
        "phi3",
        {
            "head_dim": 6,
            "original_max_position_embeddings": 16,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.5, 2.0],
                "long_factor": [1.25, 4.0, 9.0],
            },
        },
    ),
}
