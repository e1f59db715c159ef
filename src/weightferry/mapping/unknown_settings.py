"""Settings that no table knows. The name is all there is to judge them by.

Trainers save hundreds of settings about data, optimizers and logs, which must need no flag. A few
change what the model computes, and losing one of those would give another model.
"""

import re
from collections.abc import Callable
from typing import Any

from weightferry.errors import show
from weightferry.mapping.settings import Setting
from weightferry.mapping.typed_config import TypedConfig


def _any_word(patterns: str) -> str:
    """A pattern that finds one of these as whole words of a name in snake case."""
    return f"(?:^|_)(?:{'|'.join(patterns.split())})(?:_|$)"


# These words are only ever used of the model.
_MODEL_WORDS = _any_word(r"""
    [a-z]{0,7}rope nope rotary yarn ntk alibi logn soft_?cap[a-z]* sliding swa sinks? mscale mup
    (?:attn|attention|qkv?|logits?|activation)_(?:clip|clamp|cap|temp|chunk_size)[a-z]*
    clip_(?:qkv?|logits?) (?:pos|position|positional)_(?:emb|enc|interp)[a-z]* xpos
    (?:attn|attention|logits?|embed|embedding|residual|interpolation)_(?:factor|divisor|span)
    (?:local|global|chunked)_(?:attn|attention) head_temp[a-z]* use_sinkhorn
    ^(?:use_)?parallel_(?:blocks?|attn|attention|mlp|ffn|layers?)$
    ^(?:layers?|attn|attention)_(?:types|pattern)$
""")
# These are also used of gradients, losses, rewards and memory.
_SHARED_WORDS = _any_word(r"""
    theta multipliers? mult (?:re)?scale[ds]? scaling scalar cap caps capping clamp
    [a-z]*norms?(?:1p)? normali[sz][a-z]+ ln windows? activations? act
    [a-z]*(?:glu|elu|silu|swish)2? router routing routed topk gated? gating capacity
    softmax sigmoid residual causal bidirectional mish nonlinearity (?:moe|experts?)_top_k
    (?:score|scoring)_func[a-z]* expert_choice
""")
# How a thing is computed or who reports it, and not what is computed.
_EXECUTION_WORDS = _any_word(r"""
    fuse fused fusion kernels? backend impl triton fp32 fp16 bf16 fp8 dtype recompute cached?
    ^sglang ^vllm ^log(?!_n_) logging wandb tensorboard swanlab mlflow ^data[a-z]*
""")
_TRAINING_WORDS = _any_word(r"""
    loss(?:es)? aux grads? gradients? lr optim[a-z]* adamw? muon decay warmup init dropout amp
    data[a-z]* batch tokenizer sampling rewards? advantages? kl ppo grpo dpo rollout teacher ^lora
    ^eval ^inference checkpoint[a-z]* ckpt offload[a-z]* swap overlap comm cp memory mem bucket
    buffer profil[a-z]+ debug ci trace replay monitor[a-z]* metrics? throughput stats freeze frozen
    save dump path dir timeout interval port ip host health retry bbox image
    clip_(?:by_)?(?:global_)?norm norm_clip ^noise entropy ema spikes? stopping smoothing epochs?
    sched[a-z]* curriculum distill[a-z]* kd shuffle packing prefetch queue workers? blend fim
    unicode ^report ^print ^track ^record ^best mfu straggler heartbeat watchdog nsys
""")
# Ordinary models have these on, so it is turning one off that changes the function.
_USUALLY_ON = re.compile(
    r"(?:use_|is_)?(?:scale_(?:attn|attention)(?:_weights|_scores|_logits)?|"
    r"causal(?:_mask|_attn|_attention)?|pre_(?:layer_?)?(?:norm|ln))"
)


def speaks_of_function(name: str) -> bool:
    """Whether a name suggests RoPE, a scale, a cap, a norm, a window, an activation or routing."""
    name = name[:200].lower().replace("-", "_")
    if re.search(_MODEL_WORDS, name):
        return not re.search(_EXECUTION_WORDS, name)
    return bool(re.search(_SHARED_WORDS, name)) and not (
        re.search(_EXECUTION_WORDS, name) or re.search(_TRAINING_WORDS, name)
    )


def is_set(name: str, value: Any) -> bool:
    """Whether a value is other than the usual ways to say "off"."""
    if isinstance(value, str):
        return value.strip().lower() not in ("", "none", "null", "false", "off", "disabled")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return bool(value)
    # A scale of 1 does nothing, except in attention, where the usual scale is not 1.
    multiplies = re.search("scal|mult|factor", name) and not re.search(
        "attn|attention|softmax|query|qk|base|depth", name
    )
    return value not in (0, -1) and not (multiplies and value == 1)


class UnknownSettings(Setting):
    """Stops the run for each setting that no table read and that may change the function."""

    def __init__(self, is_harmless: Callable[[str, TypedConfig], bool]) -> None:
        self._is_harmless = is_harmless

    def finish(self, cfg: TypedConfig) -> None:
        for key in cfg.unread():
            if self._is_harmless(key, cfg) or not speaks_of_function(key):
                continue
            value = cfg.raw(key)
            is_unusual = is_set(key, value)
            if isinstance(value, bool) and _USUALLY_ON.fullmatch(key):
                is_unusual = not value
            if is_unusual and key not in cfg.corrections.features:
                cfg.findings.object_to(
                    key,
                    f"{cfg.where} has {key} = {show(value)}. weightferry does not know this "
                    "setting, and its name suggests that it changes what the model computes.",
                )
