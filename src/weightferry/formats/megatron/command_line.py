"""The `args` that we save, and the flags that start a run from them."""

import shlex
from typing import Any

from weightferry.containers.pickling import Global, Instance
from weightferry.containers.torch_file import dtype_global
from weightferry.formats.megatron import config_writer
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Model
from weightferry.model.settings import Values
from weightferry.tensors import DType


def training_arguments(model: Model, layout: Layout) -> Values:
    """What a run needs beyond the architecture, to start at all and to compute the same."""
    a = model.architecture
    return {
        "num_experts": a.num_experts or None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": model.dtype is DType.bfloat16,
        "fp16": model.dtype is DType.float16,
        # Megatron refuses to train experts under tensor parallelism without it.
        "sequence_parallel": a.num_experts > 0 and layout.tp > 1,
        **config_writer.kernel_settings(a),
    }


def for_local_layers(a: Architecture) -> Values:
    """What megatron-core's own layers need, where Transformer Engine's need nothing."""
    return {
        # Their norms are torch's, which support neither of these two.
        "no_persist_layer_norm": True,
        "sequence_parallel": False,
        # In older releases the fused kernel ignores a sliding window.
        "masked_softmax_fusion": not a.sliding_window,
    }


def namespace(values: Values, layout: Layout, dtype: DType) -> Instance:
    """The `args` to save: those of the flags, and what loaders look up under other names."""
    derived = {
        "norm_epsilon": values["layernorm_epsilon"],
        "apply_layernorm_1p": values["layernorm_zero_centered_gamma"],
        "add_position_embedding": True,  # compared on load, and true even with RoPE
        "virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "params_dtype": dtype_global(dtype),
    }
    saved = layout.arguments(experts=False) | values | derived
    return Instance(Global("argparse", "Namespace"), saved)


_FLAGS = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
}
_FLAGS_WHEN_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "masked_softmax_fusion": "--no-masked-softmax-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
# Left out at these values, so that releases without the flag take the same command line.
_DEFAULTS = {
    "rotary_percent": 1,
    "rotary_base": 10000,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,  # only forks have flags for these two; see `output_limits`
    "beta_slow": 1,
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "expert_model_parallel_size": 1,
}


def flags(values: Values) -> str:
    words = []
    for key, value in values.items():
        flag = "--" + _FLAGS.get(key, key).replace("_", "-")
        if key in _FLAGS_WHEN_OFF:
            words += [] if value else [_FLAGS_WHEN_OFF[key]]
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False and value != _DEFAULTS.get(key):
            words += [flag, _word(value)]
    return shlex.join(words)


def _word(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # --rotary-base takes only integers
    return str(value).replace(" ", "") if isinstance(value, list) else str(value)
