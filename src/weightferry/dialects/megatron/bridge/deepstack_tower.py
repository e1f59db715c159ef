"""The tower of Qwen3-VL and Qwen3.5, which Megatron-Bridge builds from Megatron's own layers."""

from dataclasses import replace

import msgspec

from weightferry.dialects.common.tower_settings import VISION
from weightferry.dialects.megatron.bridge import towers
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.sharding import COLUMNS, COPIED, ROWS, ShardedRule
from weightferry.mapping.rules import Fuse, under
from weightferry.mapping.settings import Derived, Features, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.blocks.towers import DeepstackTower, DeepstackVision
from weightferry.model.rope import LinearScaling

PREFIX = "vision_model."

# Bridge takes the sizes from the tower's config, and ignores these.
_ALWAYS = {"hidden_act": "gelu_pytorch_tanh", "rope_theta": 10000.0}
# The language model's config has these again, and works out the positions of an image by them.
_REPEATED = "patch_size", "temporal_patch_size", "spatial_merge_size"


def _heads(tower: DeepstackTower) -> int:
    return tower.deepstack_vision.num_heads


def _merger(prefix: str, role: str) -> list[ShardedRule]:
    return under(
        prefix,
        ShardedRule("patch_norm.*", f"{role}_norm", tp=COPIED),
        ShardedRule("linear_fc1.*", f"{role}_up", tp=ROWS),
        ShardedRule("linear_fc2.*", f"{role}_down", tp=COLUMNS),
    )


_QKV = "vision_q", "vision_k", "vision_v"
_RULES = under(
    PREFIX,
    ShardedRule("patch_embed.proj.*", "vision_patches", tp=COPIED),
    ShardedRule("pos_embed.*", "vision_positions", tp=COPIED),
    *under(
        "decoder.layers.{layer}.",
        ShardedRule("input_layernorm.*", "vision_attention_norm", tp=COPIED),
        ShardedRule("self_attention.linear_qkv.*", *_QKV, via=[Fuse(_heads)], tp=ROWS),
        ShardedRule("self_attention.linear_proj.*", "vision_attention_out", tp=COLUMNS),
        ShardedRule("pre_mlp_layernorm.*", "vision_mlp_norm", tp=COPIED),
        ShardedRule("mlp.linear_fc1.*", "vision_up", tp=ROWS),
        ShardedRule("mlp.linear_fc2.*", "vision_down", tp=COLUMNS),
    ),
    *_merger("merger.", "vision_merger"),
    *_merger("decoder.deepstack_merger_list.{layer}.", "vision_deepstack"),
)


def _read(cfg: TypedConfig, features: Features) -> Values:
    stated: Values = {"deepstack_visual_indexes": []} | cfg.get(VISION, Values, {})
    return {"deepstack_vision": cfg.typed(VISION, stated | _ALWAYS, DeepstackVision)}


def _write(a: Architecture) -> Values:
    tower = msgspec.json.decode(msgspec.json.encode(a.deepstack_vision)) | _ALWAYS
    return {VISION: tower, **{key: tower[key] for key in _REPEATED}}


def with_tower(provider: Provider, model_type: str, config_class: str) -> Provider:
    """The provider with this tower, whose config has that class in transformers."""

    def more_config(model: Model) -> Values:
        tower = _write(model.architecture)[VISION]
        return {
            **provider.more_config(model),
            **towers.settings_of(model),
            **towers.token_ids(model.hf_config, "bos_token_id", "eos_token_id"),
            VISION: towers.transformers_config(model_type, config_class, tower),
        }

    return replace(
        provider,
        family=lambda a: model_type,
        settings=[
            *provider.settings,
            towers.multimodal_rope(interleaved=True),
            Derived(_read, _write),
            Switch("use_hf_vision_model", False),
        ],
        own_keys=[*provider.own_keys, "num_position_embeddings"],  # only the tower's config counts
        lacks_scalings=(LinearScaling, *towers.NOT_FOR_MULTIMODAL_ROPE),
        more_config=more_config,
        hf_config=lambda cfg, a: provider.hf_config(cfg, a) | towers.read_settings(cfg, a),
        rules=[*provider.rules, *_RULES],
        tower=(PREFIX,),
    )
