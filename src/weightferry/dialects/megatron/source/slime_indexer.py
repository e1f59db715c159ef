"""GLM-5 as slime builds it. Its `args` say nothing of the indexers, so the tensors have to."""

from weightferry.dialects.megatron.blocks import indexer
from weightferry.dialects.megatron.names import DECODER
from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.settings.overlay import Overlay
from weightferry.errors import DamagedError
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.blocks.latent_attention import sharing_period
from weightferry.model.features import Depth
from weightferry.state_dict import StateDict

_SPEC = ["slime_plugins.models.glm5.glm5", "get_glm5_spec"]
# Its code has these values, whatever the model's config says.
_ALWAYS = {
    "dsa_indexer_topk": 2048,
    "dsa_indexer_k_norm_epsilon": 1e-6,
    "dsa_indexer_rope_interleaved": True,
}


def with_indexers(args: TypedConfig, state: StateDict) -> TypedConfig:
    """`args` as Megatron would state the same model."""
    if args.raw("spec") != _SPEC:
        return args
    tensors = state.tensors | {name: shards[0].tensor for name, shards in state.shards.items()}

    def rows(layer: int, module: str) -> int:
        tensor = tensors.get(f"{DECODER}{layer}.self_attention.{module}.weight")
        return tensor.shape[0] if tensor and tensor.shape else 0

    size, heads = rows(0, "wk"), rows(0, "weights_proj")
    if not size or not heads:
        raise DamagedError(state.where, "its first layer lacks the indexer that its spec builds")
    layers = range(args.get("num_layers", Depth, 1))
    period, offset = sharing_period(tuple(layer for layer in layers if not rows(layer, "wk")))
    stated = {"dsa_indexer_head_dim": size, "dsa_indexer_n_heads": heads}
    stated |= {indexer.PERIOD: period, indexer.OFFSET: offset}
    return Overlay(args, {"spec": None, VARIANT: "dsa", **_ALWAYS, **stated})
