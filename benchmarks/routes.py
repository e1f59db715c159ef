"""What is measured: the models, and each route with its targets."""

from typing import NamedTuple

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

_LLAMA4 = _LLAMA | {
    "model_type": "llama4_text",
    "intermediate_size": 3072,
    "intermediate_size_mlp": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_local_experts": 16,
}

# All in bfloat16, and about 3 GB.
MODELS = {
    "llama": _LLAMA,
    "llama4": _LLAMA4,
    # One layer of Maverick, with 12 of its 128 experts.
    "maverick": _LLAMA4
    | {"vocab_size": 2048, "hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 1}
    | {"num_attention_heads": 40, "num_local_experts": 12},
    # 9,216 matrices of 330 kB.
    "experts": _LLAMA
    | {"model_type": "qwen3_moe", "vocab_size": 2048, "hidden_size": 640, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_experts": 128, "moe_intermediate_size": 256},
    # Nearly all of it is 5120 x 16384 matrices.
    "wide": _LLAMA
    | {
        "vocab_size": 2048,
        "hidden_size": 5120,
        "intermediate_size": 16384,
        "num_hidden_layers": 5,
        "num_attention_heads": 40,
    },
}


class Route(NamedTuple):
    """A Hugging Face model converted to a format, and the result converted back."""

    name: str
    model: str
    options: str
    most_ratio: float = 1.0
    most_mib: int = 256
    peer: str | None = None
    # A module that stores the result as its framework would. Then only the way back is timed.
    restored_by: str | None = None


ROUTES = [
    Route("megatron", "llama", "--to megatron", most_ratio=0.7, peer="bridge"),
    Route("legacy", "llama", "--to megatron-legacy --tp 8 --pp 2"),
    Route("ranks", "llama", "--to megatron-torch --tp 8 --pp 2"),
    Route("experts", "experts", "--to megatron"),
    Route("nemo", "llama4", "--to nemo", peer="nemo"),
    Route("transposes", "maverick", "--to nemo", most_mib=512),
    Route("cerebras", "llama", "--to cerebras"),
    Route("lz4", "llama", "--to cerebras", most_ratio=1.5, restored_by="lz4_tiles"),
    Route("columns", "wide", "--to megatron-torch --tp 8", most_mib=512),
]
