"""The linear layer with a norm after it, which Megatron-Bridge and NeMo use for Gemma and EXAONE.

That norm has the epsilon 1e-5 whatever the config says, and its linear layer can have no bias.
"""

from collections.abc import Iterator

from weightferry.findings import Findings
from weightferry.mapping.settings import Derived, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Positive

LINEAR = "megatron.bridge.models.common.te_layers.TERowParallelLinearLayerNorm"
NORM = "post_layernorm"  # its name inside the linear layer
EPSILON = "post_norm_eps"  # the feature. No config has a key for it, so our own `args` record it
_FIXED_EPS = 1e-5
_AS_FIXED = f"{EPSILON}={_FIXED_EPS:g}"

SETTINGS = Table(
    Fixed(post_norms=True),
    Switch("add_bias_linear", False),
    Derived(writer=lambda a: {"add_bias_linear": False}),
)


def saved_arguments(a: Architecture) -> Values:
    return {EPSILON: a.post_norm_eps} if a.post_norm_eps else {}


def with_saved_epsilon(a: Architecture, args: TypedConfig) -> Architecture:
    saved = args.get(EPSILON, Positive)
    return a.replace(post_norm_eps=saved) if saved and not a.post_norm_eps else a


def _epsilon(a: Architecture) -> float:
    return float(a.post_norm_eps or a.norm_eps)


def correct_epsilon(a: Architecture) -> str:
    """The statement that gives these norms of a loaded `model` the model's epsilon."""
    if _epsilon(a) == _FIXED_EPS:
        return ""
    return (
        f"[setattr(module, 'eps', {_epsilon(a)!r}) for chunk in model "
        "for name, module in chunk.named_modules() "
        f"if name.endswith('.{NORM}') and 'decoder.' in name]"  # a tower has its own
    )


def warnings(a: Architecture, writing: bool) -> Iterator[str]:
    if writing and _epsilon(a) != _FIXED_EPS:
        yield (
            f"Megatron-Bridge gives each {NORM} the epsilon {_FIXED_EPS:g}, where the model has "
            f"{_epsilon(a):g}, and has no setting for it. The call that loads the output corrects "
            "that. Do the same in training."
        )


def report_on_source(a: Architecture, findings: Findings, trained: bool) -> None:
    """An import is still the original model. Trained weights have learnt one of two epsilons."""
    if not a.post_norms or a.post_norm_eps or a.norm_eps == _FIXED_EPS:
        return
    if trained:
        findings.object_to(EPSILON, f"{_doubt(a)} If it did not, pass --set {_AS_FIXED}.")
    else:
        findings.note(f"{_fault(a)} The source is untrained, so the output has the config's.")


def report_on_adapter(a: Architecture, base: Architecture | None, findings: Findings) -> None:
    """An adapter has no place for the epsilon, so only a merge can keep it."""
    if a.norm_eps != _FIXED_EPS and not (base and base.post_norm_eps):
        way_out = f"merge the adapter into its base model, and pass --set {_AS_FIXED}"
        findings.object_to(EPSILON, f"{_doubt(a)} If it did not, {way_out}.")


def _fault(a: Architecture) -> str:
    return (
        f"Megatron-Bridge and NeMo give each {NORM} the epsilon {_FIXED_EPS:g}, where the config "
        f"has {a.norm_eps:g}."
    )


def _doubt(a: Architecture) -> str:
    return (
        f"{_fault(a)} The output would be the model that was trained only if the run corrected "
        "that, which a checkpoint does not show."
    )
