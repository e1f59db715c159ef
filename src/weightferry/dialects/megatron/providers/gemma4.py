"""The language model of Gemma 4. Bridge has one class for the dense models and one for experts."""

import re
from collections.abc import Callable, Iterator

from weightferry.dialects.common.gemma_settings import (
    SCALED_EMBEDDING,
    read_shared_layers,
    write_shared_layers,
)
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.providers import gemma3
from weightferry.dialects.megatron.settings.common import pattern_of
from weightferry.dialects.megatron.settings.model_config import TANH_GELU
from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.findings import Findings
from weightferry.mapping.rules import Fuse, Step, key_value_heads, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.base import Block
from weightferry.model.features import Count, Size
from weightferry.model.rope import ProportionalScaling
from weightferry.tensors import Shape, Tensor

_LAYER = names.DECODER + "{layer}."
_ATTENTION = re.compile(r"(decoder\.layers\.)(\d+)\.self_attention(_sliding|_global)?(\..+)")
_SKIP = "window_attn_skip_freq"
_DENSE_VALUE_EPS = 1e-6  # the dense class norms the values with this, whatever its config says


class _KeyAsValue(Step):
    """Where the keys give the values too, Megatron has rows for values that it never uses."""

    def apply(self, tensors: list[Tensor], block: Block) -> list[Tensor]:
        return [*tensors, tensors[-1]]

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Block) -> list[Tensor]:
        return tensors[:-1]


_QKV_RULES = [
    ShardedRule("self_attention.linear_qkv.*", "q", "k", "v", via=[Fuse(key_value_heads)], tp=ROWS),
    ShardedRule(
        "self_attention.linear_qkv.*", "q", "k", via=[_KeyAsValue(), Fuse(key_value_heads)], tp=ROWS
    ),
]


def _is_stacked(a: Architecture) -> bool:
    return not a.double_wide_mlp_layers


def _layers_of(suffix: str, a: Architecture) -> list[int]:
    full = set(gemma3.full_layers(a))
    return [n for n in range(a.num_hidden_layers) if (n in full) == (suffix == "_global")]


def _to_stored(name: str, a: Architecture) -> str:
    """The two kinds of attention differ in shape, so each is stacked over its own layers."""
    if not (match := _ATTENTION.fullmatch(name)):
        return name
    layer = int(match[2])
    suffix = "_global" if layer in gemma3.full_layers(a) else "_sliding"
    number = _layers_of(suffix, a).index(layer) if _is_stacked(a) else layer
    return f"{match[1]}{number}.self_attention{suffix}{match[4]}"


def _from_stored(name: str, a: Architecture) -> str:
    if not (match := _ATTENTION.fullmatch(name)) or not match[3]:
        return name
    layer, layers = int(match[2]), _layers_of(match[3], a)
    if _is_stacked(a):
        if layer >= len(layers):
            return name  # the inventory will name it
        layer = layers[layer]
    return f"{match[1]}{layer}.self_attention{match[4]}"


def _rotated_share(key: str) -> Derived:
    def read(cfg: TypedConfig, features: Features) -> Values:
        given = {"factor": 1.0, "partial_rotary_factor": cfg.get(key, float, 0.25)}
        return {"rope_scaling": cfg.typed(key, given, ProportionalScaling)}

    def write(a: Architecture) -> Values:
        proportional = isinstance(a.rope_scaling, ProportionalScaling)
        return {key: a.rope_scaling.partial_rotary_factor if proportional else 1.0}

    return Derived(read, write)


def _or_else(key: str, feature: str, usual: str) -> Derived:
    """A feature for one kind of layer, which has the value of `usual` unless it is set."""
    read: Callable[[TypedConfig, Features], Values] = Carry(key, feature).read
    return Derived(read, lambda a: {key: getattr(a, feature) or getattr(a, usual)})


def _read_dense_windows(cfg: TypedConfig, features: Features) -> Values:
    """This class takes the window as megatron-core does, but a list of any kind as its pattern."""
    before, _ = cfg.get("window_size", tuple[Count, int], (511, 0))
    is_list = isinstance(cfg.raw(_SKIP), list | tuple)
    if is_list and (slides := features.per_layer(_SKIP, bool | int | str)):
        full = features.layers(lambda layer: slides[layer] not in (1, "sliding_attention"))
    else:
        period = cfg.get(_SKIP, Size)
        full = features.layers(lambda layer: period and (layer + 1) % period == 0)
    return {"sliding_window": before + 1, "full_attention_layers": full}


def _write_dense_windows(a: Architecture) -> Values:
    window = a.sliding_window or a.max_position_embeddings
    return {"window_size": (window - 1, 0), _SKIP: pattern_of(a, gemma3.full_layers(a), 0)}


def _write_dense(a: Architecture) -> Values:
    # The branch for a layer's own embedding has this activation, whatever the config says.
    fixed = TANH_GELU if a.hidden_size_per_layer_input else {}
    return {
        **fixed,
        **write_shared_layers(a),
        "per_layer_embed_vocab_size": a.vocab_size_per_layer_input,
        "masked_softmax_fusion": False,  # in older releases that kernel ignores a window
    }


def _correct_value_norm(a: Architecture) -> str:
    """The statement that gives the norm of the values the model's epsilon, in a loaded `model`."""
    if a.norm_eps == _DENSE_VALUE_EPS:
        return ""
    norm = f"(v / (v.float().square().mean(-1, keepdim=True) + {a.norm_eps!r}).sqrt()).to(v)"
    return (
        f"[setattr(module, '_v_norm', lambda v: {norm}) for chunk in model "
        "for module in chunk.modules() if hasattr(module, '_v_norm')]"
    )


def _value_norm_fault(a: Architecture) -> str:
    return (
        f"Megatron-Bridge norms the attention's values with the epsilon {_DENSE_VALUE_EPS:g}, "
        f"where the model has {a.norm_eps:g}, and has no setting for it."
    )


def _value_norm_warnings(a: Architecture, writing: bool) -> Iterator[str]:
    if writing and a.norm_eps != _DENSE_VALUE_EPS:
        yield f"{_value_norm_fault(a)} The call below corrects that. Do the same in training."


def _report_value_norm(a: Architecture, findings: Findings, trained: bool) -> None:
    if trained and a.norm_eps != _DENSE_VALUE_EPS:
        findings.object_to(
            "value_norm",
            f"{_value_norm_fault(a)} The output has the model's epsilon there, so it is the model "
            "that was trained only if the run corrected that.",
        )


_BOTH = Table(
    SCALED_EMBEDDING,
    gemma3.OWN_ROPE,
    post_norms.SETTINGS,
    Carry("final_logit_softcapping"),
    Carry("attention_k_eq_v"),
    Switch("layernorm_zero_centered_gamma", False),
    Fixed(value_norm=True, layer_scalar=True),
)

GEMMA4_DENSE = Provider(
    classes=[f"{gemma3.PACKAGE}.gemma4_provider.Gemma4DenseProvider", "Gemma4DenseModelConfig"],
    chosen_for=lambda a: a.value_norm and not a.num_experts,
    family=lambda a: "gemma4_text",
    own_keys=(*gemma3.ROPE_KEYS, *gemma3.WINDOW_KEYS),
    settings=[
        _BOTH,
        Derived(_read_dense_windows, _write_dense_windows),
        Carry("full_attention_rope_base", "rope_theta"),
        _or_else("sliding_window_rope_base", "rope_local_base_freq", "rope_theta"),
        _rotated_share("full_attention_rope_partial_factor"),
        _or_else("global_kv_channels", "global_head_dim", "head_dim"),
        _or_else("num_global_query_groups", "num_global_key_value_heads", "num_key_value_heads"),
        Carry("per_layer_embed_dim", "hidden_size_per_layer_input"),
        Table(
            Carry("per_layer_embed_vocab_size", "vocab_size_per_layer_input"),
            when="hidden_size_per_layer_input",
        ),
        Derived(read_shared_layers, _write_dense),
        Derived(lambda _, f: {"qk_norm": True, "attention_scale": f["attention_scale"] or 1.0}),
        Switch("scale_embeddings_by_hidden_size", True),
    ],
    rules=under(
        _LAYER,
        *_QKV_RULES,
        ShardedRule("post_self_attn_layernorm.*", "attention_out_norm", tp=COPIED),
        ShardedRule("post_mlp_layernorm.*", "mlp_out_norm", tp=COPIED),
    ),
    to_stored=_to_stored,
    from_stored=_from_stored,
    renames_only_torch_dist=True,
    stacks_layers=_is_stacked,
    lacks_parallelism=["pp"],
    after_loading=_correct_value_norm,
    warnings=_value_norm_warnings,
    report_on_source=_report_value_norm,
)

GEMMA4_EXPERTS = Provider(
    classes=[f"{gemma3.PACKAGE}.gemma4_provider.Gemma4ModelProvider", "Gemma4ModelConfig"],
    chosen_for=lambda a: a.value_norm and a.num_experts > 0,
    recognises=lambda cfg: bool(cfg.raw("num_moe_experts")),
    family=lambda a: "gemma4_text",
    own_keys=(*gemma3.ROPE_KEYS, *gemma3.WINDOW_KEYS),
    settings=[
        *(_BOTH, gemma3.TWO_BASES, gemma3.WINDOWS, _rotated_share("global_rotary_percent")),
        _or_else("global_head_dim", "global_head_dim", "head_dim"),
        _or_else("num_global_key_value_heads", "num_global_key_value_heads", "num_key_value_heads"),
        # Its router divides the chosen scores by their sum, whatever came before.
        Derived(writer=lambda a: {"moe_router_pre_softmax": True}),
        Fixed(norm_topk_prob=True, routed_scaling_factor=1.0),
        Fixed(separate_expert_norms=True, learned_router_scales=True),
    ],
    layer_specs=["gemma4_moe_layer_spec", "gemma4_block_spec"],
    rules=under(
        _LAYER,
        *_QKV_RULES,
        ShardedRule("self_attention.linear_qkv.layer_norm_weight", "attention_norm", tp=COPIED),
        ShardedRule("pre_mlp_layernorm.*", "routed_norm", tp=COPIED),
        ShardedRule("post_ffn_layernorm.*", "mlp_out_norm", tp=COPIED),
    ),
    to_stored=_to_stored,
    from_stored=_from_stored,
    renames_only_torch_dist=True,
    after_loading=post_norms.correct_epsilon,
    warnings=post_norms.warnings,
)

PROVIDERS = [GEMMA4_DENSE, GEMMA4_EXPERTS]
