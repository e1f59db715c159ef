"""torchtitan's Llama and Qwen3. A run stores no setting, so a Hugging Face config gives them."""

from dataclasses import replace
from typing import ClassVar

from msgspec.structs import replace as replace_field

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.native.dialect import Native, with_weights
from weightferry.dialects.native.params import FACTOR, llama_3_scaling
from weightferry.errors import RefusedError, show
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.compare import real_differences
from weightferry.model.features import Positive
from weightferry.model.rope import Llama3Scaling
from weightferry.plan import Check
from weightferry.state_dict import StateDict
from weightferry.tensors import Zeros

_EXPERT_BIAS = "expert_bias"  # also the name for `--accept`
_STOCK_FACTOR = 8.0  # of every Llama that torchtitan defines
# The RoPE base of the stock flavors, and the width and depth of each.
_STOCK_LLAMA = 500_000, {(256, 6), (2048, 16), (3072, 28), (4096, 32), (8192, 80), (16384, 126)}
_STOCK_QWEN3 = (
    1_000_000,
    {(256, 8), (1024, 28), (2048, 28), (2560, 36), (4096, 36), (5120, 40), (5120, 64)}
    | {(2048, 48), (4096, 94)},
)

# What a flavor of either model can choose. In all else they are as Llama is.
_CHOSEN = """
    vocab_size hidden_size num_hidden_layers max_position_embeddings tie_word_embeddings norm_eps
    num_attention_heads num_key_value_heads head_dim intermediate_size qk_norm rope_theta
    rope_scaling num_experts moe_intermediate_size num_experts_per_tok norm_topk_prob dense_layers
""".split()  # noqa: SIM905


class Torchtitan(Native):
    """Llama has RoPE's rows in pairs, and Qwen3, under the same names, has them in halves."""

    name: ClassVar = "torchtitan"
    without_settings: ClassVar = (
        "is a checkpoint of torchtitan, which saves no config and no tokenizer. Pass --base with "
        "the model's Hugging Face folder, such as the run's hf_assets_path, or --config with its "
        "config.json."
    )

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        model = self.read_config(state, options, findings)
        a, cfg = model.architecture, TypedConfig({}, state.where, findings, options.corrections)
        _require_llama_or_qwen3(a, state)
        if not a.qk_norm:
            model = replace(model, architecture=_with_trained_scaling(a, cfg))
        elif a.rope_scaling and "rope_scaling" not in cfg.corrections.features:
            findings.object_to(
                "rope_scaling",
                "The config scales RoPE, but torchtitan's stock Qwen3 trains without that. To "
                "export what a stock flavor trained, pass --set rope_scaling=null.",
            )
        _require_trained_base(a, cfg)
        if a.num_experts and not a.norm_topk_prob:
            findings.object_to(
                "norm_topk_prob",
                "The config has norm_topk_prob = False, but torchtitan's stock Qwen3 normalises "
                "the scores of the chosen experts. Unless your flavor turned route_norm off, "
                "correct the config.",
            )
        state = _without_expert_bias(state, findings)
        return with_weights(model, state, findings, interleaved=not a.qk_norm)


def _require_llama_or_qwen3(a: Architecture, state: StateDict) -> None:
    plain = Architecture(**{name: getattr(a, name) for name in _CHOSEN})
    others = real_differences(a, plain)
    if a.num_experts and not a.qk_norm:  # of the two, only Qwen3 has experts
        others = [*others, "num_experts"]
    if others:
        raise RefusedError(
            f"{state.where} is a checkpoint of torchtitan, of which weightferry reads Llama and "
            f"Qwen3. The config has {others[0]} = {show(getattr(a, others[0]))}, so it describes "
            "another model. Give the config of the model that was trained."
        )


def _with_trained_scaling(a: Architecture, cfg: TypedConfig) -> Architecture:
    """torchtitan builds a model from its own flavors, and never looks at the config's RoPE."""
    scaling, factor = a.rope_scaling, cfg.get(FACTOR, Positive)
    if "rope_scaling" in cfg.corrections.features:
        return a
    if not isinstance(scaling, Llama3Scaling):
        if factor:
            return a.replace(rope_scaling=llama_3_scaling(factor))
        cfg.findings.object_to(
            "rope_scaling",
            "The config has no llama3 RoPE scaling, but torchtitan's stock Llamas train with it, "
            f"and {cfg.where} does not record which it had. For a stock flavor, pass --set "
            f"{FACTOR}={_STOCK_FACTOR:g}. Otherwise the output has the config's RoPE.",
        )
    elif factor:
        return a.replace(rope_scaling=replace_field(scaling, factor=factor))
    elif scaling.factor != _STOCK_FACTOR:
        cfg.findings.refusals.append(
            f"The config scales RoPE by {scaling.factor:g}, but torchtitan's stock Llamas train "
            f"with {_STOCK_FACTOR:g}, and {cfg.where} does not record which it had. For a stock "
            f"flavor, pass --set {FACTOR}={_STOCK_FACTOR:g}. If yours had the config's factor, "
            f"pass --set {FACTOR}={scaling.factor:g}."
        )
    return a


def _require_trained_base(a: Architecture, cfg: TypedConfig) -> None:
    """A model of other sizes is the user's own flavor, and then only the config describes it."""
    base, sizes = _STOCK_QWEN3 if a.qk_norm else _STOCK_LLAMA
    may_be_stock = (a.hidden_size, a.num_hidden_layers) in sizes
    if may_be_stock and a.rope_theta != base and "rope_theta" not in cfg.corrections.features:
        cfg.findings.refusals.append(
            f"The config has rope_theta = {a.rope_theta:.15g}, but torchtitan's stock flavor of "
            f"this size trains with {base}, and {cfg.where} does not record which it had. For a "
            f"stock flavor, pass --set rope_theta={base}. If yours had the config's, pass --set "
            f"rope_theta={a.rope_theta:.15g}."
        )


def _without_expert_bias(state: StateDict, findings: Findings) -> StateDict:
    """torchtitan balances its experts with a bias on their scores, which Qwen3 does not have."""
    biases = [name for name in state.tensors if name.rpartition(".")[2].startswith(_EXPERT_BIAS)]
    reason = (
        f"The run chose its experts with the help of {_EXPERT_BIAS}, for which Qwen3 has no place. "
        "Without it, some tokens go to other experts than in training."
    )
    if biases and _EXPERT_BIAS in findings.accept:
        findings.object_to(_EXPERT_BIAS, reason)
    for name in biases:
        key, bias = state.stored_names[name], state.tensors[name]
        if _EXPERT_BIAS in findings.accept or findings.drops(key):
            findings.leave_behind(f"the routers' {_EXPERT_BIAS}")
        else:
            complaint = (
                f"{state.where}: {key} is not zero. {reason} To convert anyway, pass "
                f"--accept {_EXPERT_BIAS}."
            )
            findings.checks.append(Check(bias, Zeros(bias.shape, bias.dtype), complaint))
    return replace(state, tensors={n: t for n, t in state.tensors.items() if n not in biases})
