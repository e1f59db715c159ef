"""`args`, the command line that Megatron-LM saves."""

from typing import Any

from weightferry.containers.unpickling import Record
from weightferry.dialects.megatron.blocks import (
    LATER_IN_ARGUMENTS,
    attention,
    experts,
    heads,
    latent_attention,
    prediction,
)
from weightferry.dialects.megatron.padding import MULTIPLE
from weightferry.dialects.megatron.parallel import MOST_RANKS, Layout
from weightferry.dialects.megatron.settings import common, forks, model_config, no_effect, releases
from weightferry.dialects.megatron.settings.rope import RopeKeys, YarnKeys, positions
from weightferry.errors import DamagedError, show
from weightferry.mapping.settings import NEGATED, Carry, Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size
from weightferry.model.run import Padding

ARGS = "args"

_HYBRID_SPECS = (
    ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
    ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
)


def _read_groups(cfg: TypedConfig, features: Features) -> Values:
    groups = cfg.get("num_query_groups", Size)  # says 1 in a model without groups
    grouped = cfg.get("group_query_attention", bool, False)
    return {
        "num_key_value_heads": groups if grouped and groups else features["num_attention_heads"]
    }


def _write_groups(a: Architecture) -> Values:
    grouped = a.num_key_value_heads != a.num_attention_heads
    return {"group_query_attention": grouped, "num_query_groups": a.num_key_value_heads}


def _read_activation(cfg: TypedConfig, features: Features) -> Values:
    if cfg.get("swiglu", bool):
        return {"hidden_act": "silu", "gated_mlp": True}
    if cfg.get("quick_geglu", bool):
        return {"hidden_act": "quick_gelu", "gated_mlp": True}
    if cfg.get("squared_relu", bool):
        return {"hidden_act": "relu2", "gated_mlp": False}
    # The fused kernel and Transformer Engine both compute the tanh approximation.
    fused = cfg.get("bias_gelu_fusion", bool, True) and features["mlp_bias"]
    approximate = fused or any(
        cfg.get(key, bool) for key in ("openai_gelu", "use_te_activation_func")
    )
    return {"hidden_act": "gelu_tanh" if approximate else "gelu", "gated_mlp": False}


def _write_activation(a: Architecture) -> Values:
    if a.gated_mlp and a.hidden_act == "quick_gelu":
        return {"swiglu": False, "quick_geglu": True}
    if a.gated_mlp:
        return {"swiglu": True}
    if a.hidden_act == "relu2":
        return {"swiglu": False, "squared_relu": True}
    return {"swiglu": False, "bias_gelu_fusion": a.hidden_act == "gelu_tanh"}


_COMMON = Table(
    common.SHAPE,
    Carry("max_position_embeddings"),
    Carry(
        "untie_embeddings_and_output_weights",
        "tie_word_embeddings",
        default=lambda f: True,
        spelling=NEGATED,
    ),
    Derived(_read_groups, _write_groups),
    Derived(_read_activation, _write_activation),
    positions(
        RopeKeys(
            "rotary_seq_len_interpolation_factor",
            "use_rope_scaling",
            YarnKeys("rotary_scaling_factor", "mscale"),
        )
    ),
)

TABLE = Table(
    _COMMON,
    attention.SETTINGS,
    latent_attention.settings(is_early=releases.has_arguments_before_0_14),
    prediction.SETTINGS,
    heads.SETTINGS,
    Carry("num_experts"),
    experts.SETTINGS,
    LATER_IN_ARGUMENTS,
    common.UNSUPPORTED,
    common.UnlessCarried("quick_geglu", False),
    common.UnlessCarried("softmax_scale"),
    # Any other spec names code that builds the layers its own way.
    Switch("spec", ["local"], forks.PLAIN_SPEC, *_HYBRID_SPECS),
    Derived(writer=lambda a: {"spec": _HYBRID_SPECS[0]} if a.has_single_blocks else {}),
    Switch("heterogeneous_layers_config_path"),
    Switch("wide_residual_num_streams"),
    forks.TABLE,
    no_effect.ALL_OTHERS_STOP,
)


def for_legacy_model(a: Architecture) -> Values:
    """The legacy model has fewer features, and of the RoPE scalings only the linear one."""
    values = _COMMON.write(a)
    if a.norm == "rms":  # only its LayerNorm can be centred on zero
        values["layernorm_zero_centered_gamma"] = False
    if values["position_embedding_type"] in ("yarn", "none", "mrope"):
        values["position_embedding_type"] = "rope"
    if values.pop("quick_geglu", False):
        values["swiglu"] = True
    later = ("yarn_", "mscale", "rotary_scaling_factor", "use_rope_scaling", "rope_scaling_factor")
    return {key: value for key, value in values.items() if not key.startswith(later)}


def saved_in(content: Any, where: object) -> Values | None:
    """The `args` of a loaded file, if it has them."""
    saved = content.get("args") if isinstance(content, dict) else None
    values = saved.state if isinstance(saved, Record) else saved
    if saved is not None and not isinstance(values, dict):
        raise DamagedError(
            where, f"its args are {show(saved)}, not settings; nothing in it was run"
        )
    return values


def layout(cfg: TypedConfig) -> Layout:
    def size(key: str, default: int = 1) -> int:
        return int(cfg.get(key, Size, default))

    tp = size("tensor_model_parallel_size", size("model_parallel_size"))
    found = Layout(
        tp=tp,
        pp=size("pipeline_model_parallel_size"),
        vp=size("virtual_pipeline_model_parallel_size"),
        ep=size("expert_model_parallel_size"),
        etp=size("expert_tensor_parallel_size", tp),
    )
    if found.tp * found.pp * found.ep * found.etp > MOST_RANKS * 16:
        raise DamagedError(cfg.where, "its parallel sizes are past the limit of a million ranks")
    return found


def padding(cfg: TypedConfig, tp: int) -> Padding:
    size = model_config.recorded_vocabulary(cfg)
    tokenizer = cfg.get("tokenizer_type", str, "")
    # Before 0.18, which added this setting, the NullTokenizer appended an end-of-document id.
    appends = tokenizer == "NullTokenizer" and not cfg.has_key("null_tokenizer_eod_id")
    if size and appends:
        cfg.findings.note(
            f"The run's NullTokenizer has {size + 1:,} ids: the {size:,} of its --vocab-size, and "
            "one for the end of a document."
        )
    multiple = cfg.get("make_vocab_size_divisible_by", Size, MULTIPLE)
    if forks.added_tokens(cfg):  # ms-swift grows the model to a multiple, and trains every row
        return Padding(multiples=(), at_least=size)
    return Padding(
        (multiple, multiple * tp),
        at_least=size + 1 if size and appends else size,
        # A tokenizer from a file brings its own size, whatever vocab_size says.
        exact=bool(size) and tokenizer in ("NullTokenizer", ""),
        extra_ids=cfg.get("vocab_extra_ids", int, 0),
        loaded_rows=cfg.get("padded_vocab_size", int, 0),
    )
