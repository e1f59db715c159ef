"""The models of the scale benchmark, all in bfloat16."""

from benchmarks import routes

_MAVERICK = routes.MODELS["maverick"] | {
    "vocab_size": 202048,
    "num_hidden_layers": 48,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 128,
    "interleave_moe_layer_step": 2,
    "use_qk_norm": False,
}

MODELS = routes.MODELS | {
    "Maverick": _MAVERICK,
    "Maverick x 10": _MAVERICK | {"num_hidden_layers": 480},
    "Kimi K2": {
        "model_type": "kimi_k2",
        "vocab_size": 163840,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "kv_lora_rank": 512,
        "v_head_dim": 128,
        "n_routed_experts": 384,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
    },
    "Llama 3 8B": routes.MODELS["llama"]
    | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32},
}
