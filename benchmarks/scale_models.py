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
    "Llama 3 8B": routes.MODELS["llama"]
    | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32},
}
