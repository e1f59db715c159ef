"""The delta nets of slime and miles, whose layer specs build them from a Hugging Face config.

So their `args` say nothing of them, and the tensors have to.
"""

from weightferry.dialects.megatron.blocks import delta_net
from weightferry.dialects.megatron.names import DECODER
from weightferry.dialects.megatron.settings import releases
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.errors import DamagedError
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Depth, Size
from weightferry.state_dict import StateDict
from weightferry.tensors import Shape

_SPECS = [
    [f"{fork}_plugins.models.{model}", f"get_{model}_spec"]
    for fork in ("slime", "miles")
    for model in ("qwen3_5", "qwen3_next")
]
_KEY_SIZE, _CENTRED = "linear_key_head_dim", "zero_centered_gated_norm"


def with_delta_nets(args: TypedConfig, state: StateDict, base: Architecture | None) -> TypedConfig:
    """`args` as Megatron would state the same model."""
    if args.raw("spec") not in _SPECS:
        return args
    shapes = {name: tensor.shape for name, tensor in state.tensors.items()}
    shapes |= {name: shards[0].tensor.shape for name, shards in state.shards.items()}
    nets = [f"{DECODER}{n}.{delta_net.AS_IN_HF}" for n in range(args.get("num_layers", Depth, 1))]
    values: Values = {"spec": None, "use_gated_attention": None, "attention_output_gate": True}
    if any(name.endswith("shared_experts.gate_weight") for name in shapes):
        values["moe_shared_expert_gate"] = True
    if found := [net for net in nets if f"{net}A_log" in shapes]:
        values |= _sizes(found[0], shapes, _key_size(args, base), state.where)
        values["linear_attention_freq"] = [int(f"{net}A_log" in shapes) for net in nets]
        values |= {VARIANT: delta_net.NAMES[0], _CENTRED: False}
    return Overlay(args, values)


def _key_size(args: TypedConfig, base: Architecture | None) -> int:
    """The tensors show the width of all the keys, but not how many heads share it."""
    if _KEY_SIZE in args.corrections.values:
        return int(args.get(_KEY_SIZE, Size, 1))
    if base and base.linear_key_head_dim:
        return int(base.linear_key_head_dim)
    raise DamagedError(
        args.where,
        "they do not state the size of the delta nets' key heads",
        f"Pass --base with the model that the run started from, or --set {_KEY_SIZE}=N. It is "
        "128 in Qwen's releases.",
    )


def _sizes(net: str, shapes: dict[str, Shape], key_size: int, where: object) -> Values:
    match [shapes.get(net + name) for name in ("A_log", "norm.weight", "conv1d.weight")]:
        case [(heads,), (size,), (rows, _, width)]:
            return {
                "linear_num_value_heads": heads,
                "linear_value_head_dim": size,
                "linear_num_key_heads": (rows - heads * size) // (2 * key_size),
                _KEY_SIZE: key_size,
                "linear_conv_kernel_dim": width,
            }
    raise DamagedError(where, f"{net}A_log, norm.weight and conv1d.weight are not a delta net's")


def require_known_norm(a: Architecture, args: TypedConfig) -> None:
    """Some of these runs store that norm as transformers does, under Megatron's name for it."""
    is_chosen = _CENTRED in args.corrections.features
    if a.zero_centered_gated_norm and releases.is_slime(args) and not is_chosen:
        args.findings.refusals.append(
            f"{args.where}: a run of slime does not show whether out_norm holds the delta nets' "
            "gains or those minus one. If its values lie around 0, as Megatron's own do, pass "
            f"--set {_CENTRED}=true. If they lie around 1, pass --set {_CENTRED}=false."
        )
