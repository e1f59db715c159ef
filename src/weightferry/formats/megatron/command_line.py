"""The `args` that we save, and the flags that start a run from them."""

import shlex
from typing import Any

from weightferry.containers.pickling import Global, Instance
from weightferry.containers.torch_file import dtype_global
from weightferry.formats.megatron.parallel import Layout
from weightferry.model.settings import Values
from weightferry.tensors import DType


def namespace(values: Values, layout: Layout, dtype: DType) -> Instance:
    """The `args` to save: those of the flags, and what loaders look up under other names."""
    derived = {
        "norm_epsilon": values["layernorm_epsilon"],
        "apply_layernorm_1p": values["layernorm_zero_centered_gamma"],
        "add_position_embedding": True,  # compared on load, and true even with RoPE
        "virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "make_vocab_size_divisible_by": 128,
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
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
# Left out at these values, so that releases without the flag take the same command line.
_DEFAULTS = {
    "rotary_percent": 1,
    "rotary_base": 10000,
    "original_max_position_embeddings": 4096,
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "expert_model_parallel_size": 1,
}


def flags(values: Values) -> str:
    words = []
    for key, value in values.items():
        flag = "--" + _FLAGS.get(key, key).replace("_", "-")
        if key in ("beta_fast", "beta_slow"):  # there are no such flags; see `output_limits`
            continue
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
