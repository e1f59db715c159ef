"""Where Megatron's scripts or releases depart from the model that its settings describe.

A command that we print must train the same model or be rejected. It must never be misread.
"""

from collections.abc import Iterator
from typing import NamedTuple

from weightferry.dialects.interface import RELEASED_NORM_EPS
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings import rope_limits
from weightferry.dialects.megatron.settings.rope import STOCK_BASE, STOCK_LLAMA3_FACTOR
from weightferry.errors import RefusedError, show
from weightferry.findings import Findings
from weightferry.model import Architecture, Model
from weightferry.model.blocks.latent_attention import LATENT_NORM_EPS
from weightferry.model.rope import LinearScaling, Llama3Scaling, YarnScaling


class Obstacle(NamedTuple):
    """Why the stock pretrain_gpt.py cannot build a model."""

    feature: str
    reason: str
    remedy: str  # for a user who stays with pretrain_gpt.py


class Guard(NamedTuple):
    """A flag without effect that only the releases which build the model correctly know."""

    flag: str
    explanation: str


def script_obstacles(a: Architecture) -> Iterator[Obstacle]:
    scaling = a.rope_scaling
    linear = scaling.factor if isinstance(scaling, LinearScaling) else 1
    for feature, flag, value in (
        ("rope_theta", "--rotary-base", a.rope_theta),
        ("rope_scaling", "--rotary-seq-len-interpolation-factor", linear),
    ):
        if value % 1:
            yield Obstacle(
                feature,
                f"pretrain_gpt.py takes only a whole number for {flag}, and the model has {value}.",
                f"change the type of {flag} to float in its parser",
            )
    if not a.latent_attention:
        if isinstance(scaling, YarnScaling) and a.num_nextn_predict_layers:
            yield Obstacle(
                "rope_scaling",
                "pretrain_gpt.py rejects YaRN together with prediction layers.",
                "let yarn pass the checks of mtp_num_layers in its validate_args",
            )
        return
    if isinstance(scaling, YarnScaling) and (scaling.beta_fast, scaling.beta_slow) != (32, 1):
        yield Obstacle(
            "rope_scaling",
            f"The model's YaRN has beta_fast {scaling.beta_fast:g} and beta_slow "
            f"{scaling.beta_slow:g}. With latent attention, pretrain_gpt.py has no flags for them.",
            "add --beta-fast and --beta-slow to its parser, with type=float",
        )
    if not a.q_lora_rank:
        yield Obstacle(
            "q_lora_rank",
            "The model's latent attention has no query bottleneck. pretrain_gpt.py of Megatron-LM "
            "0.21 then puts a norm before linear_q_proj, which the model does not have.",
            "use a release that adds none, such as 0.14",
        )


def release_guards(a: Architecture, *, rank_files: bool) -> Iterator[Guard]:
    """For megatron-core's model, whose older scripts take some flags and then ignore them."""
    scaling = a.rope_scaling
    if isinstance(scaling, Llama3Scaling) and scaling.factor != STOCK_LLAMA3_FACTOR:
        yield _guard(
            "--output-projection-groups 8",
            f"The pretrain_gpt.py of Megatron-LM before 0.21 can ignore the RoPE scaling factor of "
            f"{scaling.factor:g} and train with 8.",
            "To use such a release, pass rope_scaling_factor=args.rope_scaling_factor where it "
            "builds the model, and leave that flag out.",
        )
    if isinstance(scaling, LinearScaling) and scaling.factor != 1:
        yield _guard(
            "--yarn-beta-slow 1",
            "The pretrain_gpt.py of Megatron-LM before 0.19 ignores linear RoPE scaling.",
            "To use such a release, pass "
            "seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor where it builds "
            "the model, and leave that flag out.",
        )
    if rank_files and a.num_nextn_predict_layers:
        yield _guard(
            "--lion-beta1 0.95",
            "Megatron-LM before 0.17 has another name for the prediction layer in rank files, and "
            "would leave it unloaded.",
            "For such a release, convert with --to megatron.",
        )


def _guard(flag: str, fault: str, way_out: str) -> Guard:
    purpose = (
        f"To keep you from using one by mistake, the command has `{flag}`, which has no effect, "
        "but which those releases reject."
    )
    return Guard(flag, f"{fault} {purpose} {way_out}")


def object_to_legacy_rope_base(a: Architecture, findings: Findings) -> None:
    if a.positions == "rope" and a.rope_theta != STOCK_BASE:
        findings.object_to(
            "rope_theta",
            f"The model's RoPE base is {a.rope_theta:,.10g}. Upstream's legacy model takes "
            "--rotary-base and then computes with 10,000, which is another model. Use --to "
            "megatron-torch, unless your fork of Megatron applies the base.",
        )


def object_to_scaling(a: Architecture, provider: Provider | None, findings: Findings) -> None:
    if (reason := rope_limits.obstacle(a, provider)) and a.rope_scaling:
        findings.object_to(
            "rope_scaling",
            f"The model has rope_scaling = {show(a.rope_scaling)}, but {reason}. The output can "
            "go without it. Converting back restores it, after training too if you name this "
            "model as the base.",
        )


def require_engine(a: Architecture) -> None:
    if a.linear_attention_layers or a.has_single_blocks:
        raise RefusedError(
            "Megatron builds this model only from Transformer Engine's layers, so leave "
            "--transformer-impl out."
        )


def require_attention_last(a: Architecture) -> None:
    """The plain model makes its prediction layers like its last layer."""
    if a.num_nextn_predict_layers and a.num_hidden_layers - 1 in a.linear_attention_layers:
        raise RefusedError(
            "The model's prediction layer has attention, but Megatron would build it as a delta "
            "net, like the last layer."
        )


def about_layers(a: Architecture, *, legacy_model: bool, engine: bool, tp: int) -> Iterator[str]:
    """What the layers that the user chose cannot do. Megatron stops there with its own error."""
    if legacy_model and engine and a.num_key_value_heads != a.num_attention_heads:
        yield (
            "Upstream's legacy model builds Transformer Engine's layers without grouped queries, "
            "so only a fork that adds them loads this output. For upstream, leave "
            "--transformer-impl out."
        )
    if not engine and a.latent_attention:
        yield (
            "Megatron-LM 0.21 cannot build latent attention from its local layers. For that "
            "release, leave --transformer-impl out."
        )
    if not engine and a.num_experts and tp > 1:
        yield (
            "To train experts with --tp, Megatron needs sequence parallelism, which its local "
            "norms lack. This output only runs inference. To train, leave --transformer-impl out."
        )


def object_to_latent_norms(model: Model, findings: Findings) -> None:
    """Megatron has one epsilon for all norms, and transformers a fixed one for the latent norms.

    0.21 takes --attention-latent-norm-epsilon, but its ordinary latent attention ignores it.
    """
    a = model.architecture
    if a.latent_attention and a.norm_eps > RELEASED_NORM_EPS and model.has_hf_config:
        findings.object_to(
            "norm_eps",
            f"Megatron gives the latent norms the model's epsilon, {a.norm_eps:g}, where "
            f"transformers gives them {LATENT_NORM_EPS:g} whatever the config says. That computes "
            "something else.",
        )
