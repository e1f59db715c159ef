"""The config and tensor names of the tower that Qwen3-VL and Qwen3.5 share."""

import msgspec

from weightferry.dialects.common.tower_settings import VISION, with_rope_theta
from weightferry.mapping.rules import Fuse, Rule, under
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture


def settings(model_type: str, *, deepstack: bool) -> Derived:
    """A class without `deepstack` builds none of those mergers, whatever its config lists."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        stated = with_rope_theta(cfg.get(VISION, Values, {}))
        return {
            "deepstack_vision": stated | ({} if deepstack else {"deepstack_visual_indexes": []})
        }

    def write(a: Architecture) -> Values:
        return {
            VISION: {
                "model_type": model_type,
                **msgspec.json.decode(msgspec.json.encode(a.deepstack_vision)),
            }
        }

    return Derived(read, write)


def _merger(prefix: str, role: str) -> list[Rule]:
    return under(
        prefix,
        Rule("norm.*", f"{role}_norm"),
        Rule("linear_fc1.*", f"{role}_up"),
        Rule("linear_fc2.*", f"{role}_down"),
    )


RULES = under(
    "model.visual.",
    Rule("patch_embed.proj.*", "vision_patches"),
    Rule("pos_embed.*", "vision_positions"),
    *under(
        "blocks.{layer}.",
        Rule("norm1.*", "vision_attention_norm"),
        Rule("attn.qkv.*", "vision_q", "vision_k", "vision_v", via=[Fuse()]),
        Rule("attn.proj.*", "vision_attention_out"),
        Rule("norm2.*", "vision_mlp_norm"),
        Rule("mlp.linear_fc1.*", "vision_up"),
        Rule("mlp.linear_fc2.*", "vision_down"),
    ),
    *_merger("merger.", "vision_merger"),
    *_merger("deepstack_merger_list.{layer}.", "vision_deepstack"),
)
