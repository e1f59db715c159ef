"""GLM-5, which is built as DeepSeek-V3.2 is, with layers that share their indexers."""

from dataclasses import replace
from typing import Literal

from weightferry.dialects.hf.families.deepseek import DEEPSEEK_V32
from weightferry.dialects.hf.families.glm import DEFAULTS
from weightferry.mapping.settings import Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.latent_attention import shares_index, sharing_period


def _read_shared_indexers(cfg: TypedConfig, features: Features) -> Values:
    """Three spellings, of which transformers takes the first that is stated."""
    period, offset = cfg.get("index_topk_freq", int, 1), cfg.get("index_skip_topk_offset", int, 2)
    pattern = cfg.get("index_topk_pattern", str | list[str])
    if types := features.per_layer("indexer_types", Literal["full", "shared"]) or pattern:
        shared = [number for number, kind in enumerate(types) if kind in ("shared", "S")]
        return {"shared_index_layers": features.layers(shared.__contains__)}
    return {"shared_index_layers": features.layers(lambda i: shares_index(i, period, offset))}


def _write_shared_indexers(a: Architecture) -> Values:
    layers, shared = range(a.num_hidden_layers), a.shared_index_layers
    values: Values = {"indexer_types": ["shared" if i in shared else "full" for i in layers]}
    if shared:  # vLLM and SGLang read one of these instead
        period, offset = sharing_period(shared)
        if shared == tuple(i for i in layers if shares_index(i, period, offset)):
            values |= {"index_topk_freq": period, "index_skip_topk_offset": offset}
        else:
            values["index_topk_pattern"] = "".join("S" if i in shared else "F" for i in layers)
    return values | {"indexer_rope_interleave": True}


GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    model_type="glm_moe_dsa",
    causal_class="GlmMoeDsaForCausalLM",
    bare_class="GlmMoeDsaModel",
    releases_have_copies=False,
    defaults=dict(DEEPSEEK_V32.defaults)
    | DEFAULTS
    | {"q_lora_rank": 2048, "n_group": 1, "topk_group": 1, "index_n_heads": 32},
    settings=[
        *DEEPSEEK_V32.settings,
        Fixed(index_rope_interleaved=True),
        Switch("indexer_rope_interleave", True),
        Derived(_read_shared_indexers, _write_shared_indexers),
    ],
)

FAMILIES = [GLM_MOE_DSA]
