"""Ministral 3's language model: Mistral with queries that grow with their position."""

from dataclasses import replace

from weightferry.dialects.hf.families.mistral import MISTRAL
from weightferry.dialects.hf.rope import rope, stated_rope
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size

_BETA, _LENGTH = "llama_4_scaling_beta", "llama_4_scaling_length"
_ROPE = rope(1e6)


def _read_scaling(cfg: TypedConfig, features: Features) -> Values:
    """Its class cannot run without these two, which stand among the settings of RoPE."""
    given = stated_rope(cfg)
    return {
        **_ROPE.read(cfg, features),
        _BETA: cfg.typed(_BETA, features[_BETA] or given.get(_BETA), float),
        _LENGTH: cfg.typed(_LENGTH, features[_LENGTH] or given.get(ORIGINAL_LENGTH), Size),
    }


def _write_scaling(a: Architecture) -> Values:
    values = _ROPE.write(a)
    scaling = values["rope_scaling"] or {"rope_type": "default"}
    # YaRN's length is the same key, and goes first.
    more = {_BETA: a.llama_4_scaling_beta, ORIGINAL_LENGTH: a.llama_4_scaling_length}
    return values | {"rope_scaling": more | scaling}


MINISTRAL3 = replace(
    MISTRAL,
    model_type="ministral3",
    causal_class="Ministral3ForCausalLM",
    bare_class="Ministral3Model",
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 262144},
    settings=[*MISTRAL.settings, Derived(_read_scaling, _write_scaling)],
    admits=lambda a: a.llama_4_scaling_beta is not None,
)

FAMILIES = [MINISTRAL3]
