"""megatron-core's model config, as Megatron-Bridge keeps it in `run_config.yaml`."""

import re
from typing import Any

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.blocks import (
    LATER_IN_CONFIG,
    attention,
    experts,
    heads,
    latent_attention,
    prediction,
)
from weightferry.dialects.megatron.padding import MULTIPLE
from weightferry.dialects.megatron.settings import common, no_effect
from weightferry.dialects.megatron.settings.rope import RopeKeys, YarnKeys, positions
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.mapping.settings import Carry, Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size
from weightferry.model.run import Padding
from weightferry.state_dict import ConfigFile

RUN_CONFIG = "run_config.yaml"

# Other classes, such as Gemma's, change the function in code and not in settings.
_PLAIN_CLASSES = re.compile(
    r"(Bridge)?(GPT(?!OSS)|MLA|Hybrid|Mamba)|Nemotron(H|NanoModel|3Nano)|"
    r"DeepSeek|Kimi|GLM|(Code)?Llama(?!4)|Mistral|Mixtral|Qwen(2|3(?!5|VL))"
)
# A plain class with another layer spec may have its own attention, norms or router.
_STOCK_LAYERS = (
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "transformer_engine_full_layer_spec",
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_local_spec",
    "get_gpt_layer_with_transformer_engine_spec",
    "get_deepseek_decoder_block_spec",
    "get_transformer_block_with_experimental_attention_variant_spec",
    "get_default_hybrid_stack_spec",
    "get_default_mamba_stack_spec",
    "transformer_engine_hybrid_stack_spec",
    "transformer_engine_mamba_stack_spec",
)
_FUNCTIONS = {
    "silu": "torch.nn.functional.silu",
    "gelu": "torch.nn.functional.gelu",
    "relu": "torch.nn.functional.relu",
    "relu2": "megatron.core.activations.squared_relu",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
}
_ACTIVATIONS = {path.rpartition(".")[2]: name for name, path in _FUNCTIONS.items()} | {
    "openai_gelu": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def named(path: str) -> Values:
    """A function or dtype, as these files refer to one."""
    return {"_target_": path, "_call_": False}


def name_of(value: Any) -> str:
    """The last part of the name of a function, class or dtype."""
    path = value.get("_target_") if isinstance(value, dict) else value
    return path.rpartition(".")[2] if isinstance(path, str) else ""


def _read_activation(cfg: TypedConfig, features: Features) -> Values:
    function = cfg.raw("activation_func") or "gelu"
    if (activation := _ACTIVATIONS.get(name_of(function))) is None:
        cfg.object_to("activation_func", function)
    elif activation == "gelu" and any(
        cfg.get(key, bool) for key in ("bias_activation_fusion", "use_te_activation_func")
    ):
        activation = "gelu_tanh"  # which is what the fused kernel and Transformer Engine compute
    return {"hidden_act": activation or "silu"}


def _write_activation(a: Architecture) -> Values:
    if a.hidden_act == "gelu_tanh":
        return {"activation_func": named(_FUNCTIONS["gelu"]), "bias_activation_fusion": True}
    unfused = {} if a.hidden_act == "silu" else {"bias_activation_fusion": False}
    return {"activation_func": named(_FUNCTIONS[a.hidden_act]), **unfused}


def unfused(function: str) -> Values:
    return {"activation_func": named(function), "bias_activation_fusion": False}


TANH_GELU = unfused("megatron.core.activations.fast_gelu")


def tanh_gelu(values: Values) -> Derived:
    """As a function, which needs no kernel. Experts reject the fused one."""

    def write(a: Architecture) -> Values:
        is_needed = a.hidden_act == "gelu_tanh" and (a.gated_mlp or a.num_experts)
        return values if is_needed else {}

    return Derived(writer=write)


def _is_early(cfg: TypedConfig) -> bool:
    """megatron-core 0.14 renamed this field of its latent attention's config."""
    name = "max_position_embeddings"
    return cfg.has_key(name) and not cfg.has_key(f"original_{name}")


_COMMON = Table(
    common.SHAPE,
    Carry("num_query_groups", "num_key_value_heads", default=lambda f: f["num_attention_heads"]),
    Carry("gated_linear_unit", "gated_mlp", default=lambda f: False),
    Derived(_read_activation, _write_activation),
    Carry("softmax_scale", "attention_scale"),
    attention.SETTINGS,
    Carry("num_moe_experts", "num_experts"),
    experts.SETTINGS,
    Carry("seq_length", "max_position_embeddings"),
    Carry("share_embeddings_and_output_weights", "tie_word_embeddings", default=lambda f: True),
    positions(
        RopeKeys(
            "seq_len_interpolation_factor",
            "rope_scaling",
            YarnKeys("yarn_rotary_scaling_factor", "yarn_mscale"),
        )
    ),
    latent_attention.settings(is_early=_is_early),
    prediction.SETTINGS,
    heads.SETTINGS,
)
CARRIED = Table(_COMMON, tanh_gelu(TANH_GELU), LATER_IN_CONFIG)
NOT_CARRIED = Table(common.UNSUPPORTED, Switch("transformations", []), no_effect.ALL_OTHERS_STOP)

NEMO_TABLE = Table(_COMMON, NOT_CARRIED)
BRIDGE_TABLE = Table(CARRIED, NOT_CARRIED)


def plain_class(a: Architecture) -> str:
    """The class of Bridge for a model that needs no `Provider`."""
    name = "mla_provider.MLA" if a.latent_attention else "gpt_provider.GPT"
    name = "hybrid.hybrid_provider.Hybrid" if a.has_single_blocks else name
    return f"megatron.bridge.models.{name}ModelProvider"


def config_in(file: ConfigFile, options: ReadOptions, findings: Findings) -> TypedConfig:
    """The model's settings, which newer releases keep partly under `transformer`."""
    model = file.values.get("model")
    if not isinstance(model, dict) or not isinstance(inner := model.get("transformer", {}), dict):
        raise DamagedError(file.where, "it has no `model` section")
    values = inner | model
    values["num_moe_experts"] = values.get("num_moe_experts") or 0
    return TypedConfig(values, file.where, findings, options.corrections)


def imported_from(cfg: TypedConfig) -> str:
    """The name of the Hugging Face model that Bridge imported, if the config has it."""
    metadata = cfg.raw("extra_checkpoint_metadata")
    recorded = metadata.get("hf_model_id") if isinstance(metadata, dict) else None
    return str(cfg.raw("hf_model_id") or recorded or "")


def object_to_custom_code(cfg: TypedConfig) -> None:
    if not _PLAIN_CLASSES.match(name_of(cfg.raw("_target_")) or "GPT"):
        cfg.object_to("_target_", cfg.raw("_target_"))
    object_to_custom_layers(cfg)


def object_to_custom_layers(cfg: TypedConfig, *also_stock: str) -> None:
    for key in ("transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec"):
        spec = cfg.raw(key)
        if spec is not None and name_of(spec) not in (*_STOCK_LAYERS, *also_stock):
            cfg.object_to(key, spec)


def vocabulary_size(cfg: TypedConfig) -> int:
    """For a config without its weights."""
    if not (size := cfg.get("vocab_size", Size)):
        raise DamagedError(cfg.where, "it has no vocab_size", "Pass --set vocab_size=N.")
    return int(size)


def recorded_vocabulary(cfg: TypedConfig) -> int:
    """Or 0. Here `--set vocab_size` cuts the rows, and so cannot correct this setting."""
    as_saved = TypedConfig({"vocab_size": cfg.raw("vocab_size")}, cfg.where)
    return int(as_saved.get("vocab_size", Size, 0))


def padding(cfg: TypedConfig, tp: int) -> Padding:
    size = recorded_vocabulary(cfg)
    multiple = cfg.get("make_vocab_size_divisible_by", Size, MULTIPLE)
    return Padding((multiple, multiple * tp), at_least=size, exact=bool(size))
