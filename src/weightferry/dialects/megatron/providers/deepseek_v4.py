"""DeepSeek-V4. Its config is that of latent attention, with other meanings for many keys."""

from msgspec.structs import replace

from weightferry.dialects.interface import RELEASED_NORM_EPS
from weightferry.dialects.megatron.blocks import hyper_connections, indexer
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.settings.model_config import named
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.dialects.megatron.settings.rope import latent_scaling
from weightferry.findings import Findings
from weightferry.mapping.settings import (
    Carry,
    Derived,
    Features,
    Fixed,
    Spelling,
    Switch,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.features import Count, Positive
from weightferry.model.rope import YarnScaling

_MODULE = "megatron.bridge.models.deepseek.deepseek_v4_config."
_STACK = "megatron.bridge.models.hybrid.hybrid_provider.transformer_engine_hybrid_stack_spec"
_RATIOS = {"W": 0, "C": 4, "H": 128}  # by the letter of a layer
_IMPORTED_LENGTH = 4096  # Bridge gives every such model this length
_SCORES = Spelling(str, {name: name for name in ("sqrtsoftplus", "sigmoid")})
_SCALING = latent_scaling(is_early=lambda cfg: False)
# The common settings would read these as those of ordinary or latent attention.
_OWN_KEYS = """
    multi_latent_attention qk_layernorm window_size moe_router_score_function moe_num_hash_layers
    position_embedding_type yarn_rotary_scaling_factor yarn_original_max_position_embeddings
    yarn_beta_fast yarn_beta_slow yarn_mscale yarn_mscale_all_dim yarn_correction_range_round_to_int
    moe_router_pre_softmax
"""


def _letter(a: Architecture, layer: int) -> str:
    if layer in a.lightly_compressed_layers:
        return "C"
    return "H" if layer in a.heavily_compressed_layers else "W"


def _of_letters(letters: str) -> Values:
    return {"csa_compress_ratios": [_RATIOS.get(letter, -1) for letter in letters]}


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    ratios = cfg.get("csa_compress_ratios", list[int], [])[: features["num_hidden_layers"]]
    if len(ratios) < features["num_hidden_layers"] or not set(ratios) <= {*_RATIOS.values()}:
        cfg.object_to("csa_compress_ratios", ratios)
    hashed = cfg.get("moe_num_hash_layers", Count, 0)
    return {
        "lightly_compressed_layers": tuple(i for i, r in enumerate(ratios) if r == _RATIOS["C"]),
        "heavily_compressed_layers": tuple(i for i, r in enumerate(ratios) if r == _RATIOS["H"]),
        "hash_routed_layers": features.layers(lambda i: i < hashed),
    }


def _write_layers(a: Architecture) -> Values:
    layers = range(a.prediction_layers.stop)
    return {
        "csa_compress_ratios": [_RATIOS[_letter(a, layer)] for layer in layers],
        "moe_num_hash_layers": len(a.hash_routed_layers),
    }


def _read_scaling(cfg: TypedConfig, features: Features) -> Values:
    """Compressed layers always use YaRN, and never its amplitude."""
    cfg.raw("rope_type")
    yarn = _SCALING.read(Overlay(cfg, {"rope_type": "yarn"}), features)["rope_scaling"]
    if not isinstance(yarn, YarnScaling):
        return {"rope_scaling": None}
    values: Values = {
        "rope_scaling": replace(yarn, attention_factor=1.0, mscale=None, mscale_all_dim=None)
    }
    if features["max_position_embeddings"] == _IMPORTED_LENGTH:
        length = yarn.factor * yarn.original_max_position_embeddings
        values["max_position_embeddings"] = round(length)
    return values


def _check_class(cfg: TypedConfig, features: Features) -> Values:
    key = "attention_latent_norm_epsilon"
    if cfg.get(key, Positive, features["norm_eps"]) != features["norm_eps"]:
        cfg.object_to(key, cfg.raw(key))
    return {"norm_topk_prob": features["num_experts_per_tok"] > 1}


def _write_class(a: Architecture) -> Values:
    return {
        VARIANT: "dsv4_hybrid",
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "position_embedding_type": "rope",
        "hybrid_stack_spec": named(_STACK),
        "apply_rope_fusion": False,
        "dsa_kernel_backend": "none",  # the default needs a recent GPU and two more packages
        # This rotation changes no score. It only prepares for FP8, and needs one more package.
        "dsa_indexer_rotate_activation": False,
    }


def _object_to_large_epsilon(model: Model, findings: Findings) -> None:
    """The logits move by about as much as the two epsilons differ."""
    a = model.architecture
    if a.norm_eps > RELEASED_NORM_EPS:
        findings.object_to(
            "norm_eps",
            f"Where the residual streams are joined, Megatron has one epsilon for both norm_eps, "
            f"{a.norm_eps:g}, and hc_eps, {a.hc_eps:g}. That computes something else.",
        )


DEEPSEEK_V4 = Provider(
    classes=[_MODULE + "DeepSeekV4ModelConfig", "DeepSeekV4HybridModelProvider"],
    chosen_for=lambda a: a.compressed_attention,
    family=lambda a: "deepseek_v4",
    objections=_object_to_large_epsilon,
    nesting=Nesting(_MODULE + "DeepSeekV4ModelBuilder", _MODULE + "DeepSeekV4TransformerConfig"),
    own_keys=_OWN_KEYS.split(),
    settings=[
        Fixed(compressed_attention=True, positions="rope"),
        Switch(VARIANT, "dsv4_hybrid"),
        Switch("csa_dense_mode", False),
        Derived(_check_class, _write_class),
        Carry("v_head_dim", "head_dim"),
        Carry("q_lora_rank"),
        Carry("qk_pos_emb_head_dim", "qk_rope_head_dim"),
        Carry("output_projection_groups", "o_groups"),
        Carry("output_projection_lora_rank", "o_lora_rank"),
        Carry("csa_window_size", "sliding_window", default=lambda f: 128),
        Carry("csa_compress_rotary_base", "compress_rope_theta", default=lambda f: 40000.0),
        Derived(_read_scaling, _SCALING.write),
        Derived(_read_layers, _write_layers),
        Carry("hash_moe_vocab_size", "hash_vocab_size"),
        Carry("moe_router_score_function", "router_score", spelling=_SCORES),
        indexer.SIZES,
        hyper_connections.SETTINGS,
    ],
    lacks_parallelism=["tp"],
    mixer_letter=_letter,
    of_letters=_of_letters,
    to_stored=hyper_connections.to_stored,
    from_stored=hyper_connections.from_stored,
)

PROVIDERS = [DEEPSEEK_V4]
