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

# All in bfloat16. But for `tiny`, each is about 3 GB as it is measured.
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
    # No size is a multiple of 64, and some are odd.
    "odd": _LLAMA
    | {"vocab_size": 50257, "hidden_size": 1610, "intermediate_size": 4507}
    | {"num_attention_heads": 23, "num_key_value_heads": 23, "num_hidden_layers": 18},
    # Nearly all of it is one embedding.
    "huge": _LLAMA | {"vocab_size": 700_001, "num_hidden_layers": 1, "tie_word_embeddings": True},
    "tiny": _LLAMA
    | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4},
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


FORMATS = {
    "hf": "--to hf",
    "megatron": "--to megatron",
    "nemo": "--to nemo",
    "cerebras": "--to cerebras",
    "ranks": "--to megatron-torch --tp 8 --pp 2",
    "legacy": "--to megatron-legacy --tp 8 --pp 2",
}
_PLAIN = {"hf", "megatron", "nemo"}  # whole rows, in the same order


class Route(NamedTuple):
    target: str
    options: str
    most_ratio: float = 1.0
    most_mib: int = 256
    peer: tuple[str, str] | None = None  # a vendor's tool, and its function for the same job


class Source(NamedTuple):
    """A model, as some options convert it, and the routes that start from there."""

    model: str
    stored_as: str
    options: str
    routes: list[Route]
    finished_by: str | None = None  # a module that then changes the folder

    @property
    def name(self):
        return f"{self.model}/{self.stored_as}"


def _to_every_format(source):
    peers = {("hf", "megatron"): ("bridge", "from_hf"), ("megatron", "hf"): ("bridge", "to_hf")}
    return [
        Route(
            target,
            options,
            0.7 if {source, target} <= _PLAIN else 1.0,
            peer=peers.get((source, target)),
        )
        for target, options in FORMATS.items()
        if target != source
    ]


def _both_ways(model, name, options=None, *, dtype="", most_mib=256, peer=None):
    options = options or FORMATS[name]
    there = Route(name, options, most_mib=most_mib, peer=peer and (peer, "from_hf"))
    back = Route("hf", "", most_mib=most_mib, peer=peer and (peer, "to_hf"))
    return [Source(model, "hf", dtype, [there]), Source(model, name, f"{options} {dtype}", [back])]


SOURCES = [
    *(Source("llama", name, options, _to_every_format(name)) for name, options in FORMATS.items()),
    Source("llama", "lz4", FORMATS["cerebras"], [Route("hf", "", 1.5)], finished_by="lz4_tiles"),
    Source(
        "llama",
        "bfloat16",
        "",
        [Route(name, f"--dtype {name}") for name in ("float16", "float32", "fp8")],
    ),
    Source("llama", "fp8", "--dtype fp8", [Route("bfloat16", "--dtype bfloat16")]),
    Source(
        "llama", "lora", "--dtype bfloat16", [Route("merged", "--lora {source}/lora")], "adapter"
    ),
    *_both_ways("llama4", "nemo", peer="nemo"),
    *_both_ways("maverick", "nemo", most_mib=512),
    *_both_ways("wide", "ranks", "--to megatron-torch --tp 8", most_mib=512),
    *_both_ways("experts", "megatron"),
    *_both_ways("odd", "megatron", dtype="--dtype float32"),
    *_both_ways("huge", "megatron"),
]
