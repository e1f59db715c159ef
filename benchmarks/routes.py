"""What is measured: each route, with its targets."""

from typing import NamedTuple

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
    # Whether the ratio is to the same conversion of the model's plain twin, and not to a copy.
    against_twin: bool = False


class Source(NamedTuple):
    """A model, as some options convert it, and the routes that start from there."""

    model: str
    stored_as: str
    options: str
    routes: list[Route]
    finished_by: str | None = None  # a module that then changes the folder, with its arguments

    @property
    def name(self):
        return f"{self.model}/{self.stored_as}"

    def with_only(self, chosen):
        """The same source, with those of its routes that are among `chosen`."""
        return self._replace(routes=[r for r in self.routes if (self.name, r.target) in chosen])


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
        "gpt-oss",
        "hf",
        "",
        [
            Route("megatron", FORMATS["megatron"], most_mib=512),
            Route("mxfp4", "--dtype mxfp4", most_mib=512),
        ],
    ),
    Source("gpt-oss", "megatron", FORMATS["megatron"], [Route("hf", "")]),
    Source(
        "gpt-oss",
        "mxfp4",
        "--dtype mxfp4",
        [
            Route(name, f"{FORMATS[name]} --dtype bfloat16", 1.25, against_twin=True)
            for name in ("hf", "megatron")
        ],
    ),
    *(
        Source(
            "kimi",
            scheme,
            "--dtype bfloat16",
            [Route("hf", "--dtype bfloat16", 1.25, against_twin=True)],
            finished_by=f"quantised {scheme}",
        )
        for scheme in ("int4", "nvfp4", "e8m0")
    ),
    *_both_ways("kimi", "megatron"),
    Source(
        "llama", "lora", "--dtype bfloat16", [Route("merged", "--lora {source}/lora")], "adapter"
    ),
    *_both_ways("llama4", "nemo", peer="nemo"),
    *_both_ways("maverick", "nemo", most_mib=512),
    *_both_ways("wide", "ranks", "--to megatron-torch --tp 8", most_mib=512),
    *_both_ways("experts", "megatron"),
    *(
        source
        for model in ("hybrid", "mamba", "vision", "gemma4", "deepseek-v4", "small")
        for source in _both_ways(model, "megatron")
    ),
    *_both_ways("odd", "megatron", dtype="--dtype float32"),
    *_both_ways("huge", "megatron"),
]

# The routes that docs/speed.md and its chart show.
HEADLINE = {
    *(("llama/hf", target) for target in ("megatron", "cerebras", "ranks")),
    *((f"{name}/hf", "megatron") for name in ("hybrid", "gpt-oss")),
    *((name, "hf") for name in ("llama/megatron", "experts/megatron")),
    *((name, "hf") for name in ("gpt-oss/mxfp4", "kimi/int4")),
    ("llama4/hf", "nemo"),
    ("llama/bfloat16", "fp8"),
    ("llama/fp8", "bfloat16"),
}

# These are also timed from a cold cache, into tmpfs and through the API.
VARIED = {
    ("llama/hf", "megatron"),
    ("llama/megatron", "hf"),
    ("llama/fp8", "bfloat16"),
    ("llama4/hf", "nemo"),
    ("gpt-oss/mxfp4", "hf"),
    ("kimi/int4", "hf"),
    ("hybrid/hf", "megatron"),
    ("small/hf", "megatron"),
}
