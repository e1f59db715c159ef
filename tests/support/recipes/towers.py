"""Recipes of models with a vision tower."""

PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "head_dim": 16,
    "image_size": 24,
    "patch_size": 6,
}

BRIDGE_RECIPES = {
    "mistral3": (
        "mistral3",
        {"text_config": {"model_type": "mistral", "sliding_window": None}}
        | {"vision_config": PIXTRAL, "image_token_index": 100, "tie_word_embeddings": False},
    ),
}

_GROWING_QUERIES = {
    "rope_type": "default",
    "llama_4_scaling_beta": 0.3,
    "original_max_position_embeddings": 4,
}
MORE_RECIPES = {"ministral3": ("ministral3", {"rope_scaling": _GROWING_QUERIES})}
