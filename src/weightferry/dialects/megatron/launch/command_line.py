"""The `args` that we save, and the command or call that loads the output."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weightferry import side_files
from weightferry.containers.torch_file import dtype_global
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import config_writer
from weightferry.mapping.settings import Values
from weightferry.model import Architecture, Model
from weightferry.tensors import DType, Tensor

BRIDGE = "megatron.bridge.training.model_load_save"


class Paths(NamedTuple):
    """Where an output has what a command must name."""

    run: str
    weights: str
    tokenizer: str


def training_arguments(model: Model, layout: Layout) -> Values:
    """What a run needs beyond the architecture, to start at all and to compute the same."""
    a = model.architecture
    return {
        "num_experts": a.num_experts or None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": model.dtype is DType.bfloat16,
        "fp16": model.dtype is DType.float16,
        "sequence_parallel": layout.needs_sequence_parallel(a),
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


def as_saved(values: Values, layout: Layout, dtype: DType) -> Values:
    """The `args` to save: those of the flags, and what loaders look up under other names."""
    derived = {
        "norm_epsilon": values["layernorm_epsilon"],
        "apply_layernorm_1p": values["layernorm_zero_centered_gamma"],
        "add_position_embedding": True,  # compared on load, and true even with RoPE
        "virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "params_dtype": dtype_global(dtype),
    }
    return layout.arguments(experts=False) | values | derived


_FLAGS = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
}
_FLAGS_WHEN_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "dsa_indexer_rotate_activation": "--no-dsa-indexer-rotate-activation",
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


def flag_of(name: str) -> str:
    return "--" + _FLAGS.get(name, name).replace("_", "-")


def _flags(values: Values) -> str:
    words = []
    for key, value in values.items():
        flag = flag_of(key)
        if key in _FLAGS_WHEN_OFF:
            words += [] if value else [_FLAGS_WHEN_OFF[key]]
        elif key == "spec":
            words += [flag, *value]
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


def command(
    values: Values, more_flags: Sequence[str], files: Mapping[str, Tensor], paths: Paths
) -> str:
    flags = [_flags(values | tokenizer_arguments(files, paths.tokenizer)), *more_flags]
    script = "pretrain_hybrid.py" if "hybrid_layer_pattern" in values else "pretrain_gpt.py"
    return f"{script} --load {shlex.quote(paths.run)} {' '.join(flags)}"


def tokenizer_arguments(files: Mapping[str, Tensor], folder: str) -> Values:
    if "tokenizer.model" in files and "tokenizer_config.json" not in files:
        # transformers cannot load a folder with that file alone.
        file = f"{folder}/tokenizer.model"
        return {"tokenizer_type": "SentencePieceTokenizer", "tokenizer_model": file}
    if side_files.of_tokenizer(files):
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder}
    return {}


def bridge_call(paths: Paths) -> str:
    return f"{BRIDGE}.load_megatron_model({paths.weights!r})"


def bridge_call_with_score_head(a: Architecture, paths: Paths) -> str:
    return (
        f"from {BRIDGE} import build_and_load_model, load_model_config; "
        f"config = load_model_config({paths.weights!r})[0]; {score_head_hook(a)}; "
        f"model = build_and_load_model({paths.weights!r}, config)"
    )


def score_head_hook(a: Architecture) -> str:
    """No config describes a score head, so trainers put it into the last stage with a hook."""
    sizes = f"{a.hidden_size}, {a.num_labels}"
    head = f"LinearForLastLayer({sizes}, config.sequence_parallel, bias={a.score_bias})"
    return (
        "from megatron.bridge.models.common.heads import LinearForLastLayer; "
        "config.register_pre_wrap_hook(lambda chunks: chunks[-1].post_process "
        f"and chunks[-1].add_module('output_layer', {head}) or chunks)"
    )
