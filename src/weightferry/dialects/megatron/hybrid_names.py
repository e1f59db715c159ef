"""The tensor names of megatron-core's hybrid model, as against those of its plain one."""

from weightferry.dialects.megatron.names import DECODER, PREDICTION, Name, renamed
from weightferry.state_dict import StateDict

_PLAIN_NORM, _HYBRID_NORM = "decoder.final_layernorm.", "decoder.final_norm."
# The parts of a prediction layer that are outside the hybrid stack within it.
_AROUND_PREDICTION = "enorm.", "hnorm.", "eh_proj.", "e_proj.", "h_proj.", "hc_head_", "final_layer"


def hybrid_name(text: str, *, pairs: bool) -> str:
    """A plain model's name as a hybrid one has it. With `pairs`, each layer becomes two."""
    name = Name.parse(text)
    if name.layer is None:
        return text.replace(_PLAIN_NORM, _HYBRID_NORM)
    second = name.in_experts or name.rest.startswith(("mlp", "pre_mlp", "post_mlp"))
    if name.stack == DECODER:
        return str(name._replace(layer=2 * name.layer + second)) if pairs else text
    if name.rest.startswith(_AROUND_PREDICTION):
        return text
    stack = f"{PREDICTION}{name.layer}.mtp_model_layer.layers."
    return str(name._replace(stack=stack, layer=int(second)))


def plain_name(text: str, *, pairs: bool) -> str:
    """The inverse of `hybrid_name`. The format has taken the prediction layers' wrappers off."""
    name = Name.parse(text)
    if name.layer is None:
        return text.replace(_HYBRID_NORM, _PLAIN_NORM)
    return str(name._replace(layer=name.layer // 2)) if pairs and name.stack == DECODER else text


def with_plain_names(state: StateDict, *, pairs: bool) -> StateDict:
    return renamed(state, lambda name: plain_name(name, pairs=pairs))
