"""Megatron-Bridge's linear layer with a norm after it, which Gemma and EXAONE use.

That norm has the epsilon 1e-5 whatever the config says, and its linear layer can have no bias.
"""

from collections.abc import Iterator

from weightferry.mapping.settings import Derived, Fixed, Switch, Table
from weightferry.model import Architecture

LINEAR = "megatron.bridge.models.common.te_layers.TERowParallelLinearLayerNorm"
_BRIDGE_EPS = 1e-5

SETTINGS = Table(
    Fixed(post_norms=True),
    Switch("add_bias_linear", False),
    Derived(writer=lambda a: {"add_bias_linear": False}),
)


def correct_epsilon(a: Architecture) -> str:
    """The statement that gives these norms of a loaded `model` the model's epsilon."""
    if a.norm_eps == _BRIDGE_EPS:
        return ""
    return (
        f"[setattr(module, 'eps', {a.norm_eps!r}) for chunk in model "
        "for name, module in chunk.named_modules() "
        "if name.endswith('.post_layernorm') and 'decoder.' in name]"  # a tower has its own
    )


def warnings(a: Architecture, writing: bool) -> Iterator[str]:
    if a.norm_eps == _BRIDGE_EPS:
        return
    fault = (
        f"Megatron-Bridge gives each post_layernorm the epsilon {_BRIDGE_EPS:g}, where the model "
        f"has {a.norm_eps:g}, and has no setting for it."
    )
    if writing:
        yield f"{fault} The call that loads the output corrects that. Do the same in training."
    else:
        yield f"{fault} The output has the model's epsilon in every norm."
