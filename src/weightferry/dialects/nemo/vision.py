"""Llama 4's vision tower, adapter and projector, as NeMo configures and names them."""

from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.settings import model_config
from weightferry.mapping.rules import AddAxes, Fuse, Rule, under
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.towers import Vision, VisionTower

OMNI_MODEL = "nemo.collections.vlm.llama4.model.base.Llama4OmniModel"
OMNI_CONFIG = "nemo.collections.vlm.llama4.model.base.Llama4OmniConfig"
TOWER = "vision_transformer_config"  # its section of the config
TEXT_PREFIX = names.TEXT
PREFIXES = ("vision_model.", "vision_projection.")

_EPSILON = 1e-5  # transformers' for these norms, whatever a config says
_NEMO_EPSILON = 1e-6  # its default
_FIELDS = {
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "img_h": "image_size",
    "patch_dim": "patch_size",
    "output_dim": "vision_output_dim",
    "pixel_shuffle_ratio": "pixel_shuffle_ratio",
}


def _heads(tower: VisionTower) -> int:
    return tower.vision.num_attention_heads


RULES = [
    *under(
        "vision_model.",
        Rule("conv1._linear.*", "vision_patches"),
        Rule("class_token", "vision_class", via=[AddAxes(2)]),
        Rule("position_embeddings.*", "vision_positions"),
        Rule("ln_pre.*", "vision_first_norm"),
        Rule("ln_post.*", "vision_final_norm"),
        Rule("adapter.mlp.encoder.linear_fc1.*", "vision_adapter_in"),
        Rule("adapter.mlp.encoder.linear_fc2.*", "vision_adapter_out"),
    ),
    *under(
        "vision_model.decoder.layers.{layer}.",
        Rule("input_layernorm.*", "vision_attention_norm"),
        Rule("self_attention.linear_qkv.*", "vision_q", "vision_k", "vision_v", via=[Fuse(_heads)]),
        Rule("self_attention.linear_proj.*", "vision_attention_out"),
        Rule("pre_mlp_layernorm.*", "vision_mlp_norm"),
        Rule("mlp.linear_fc1.*", "vision_up"),
        Rule("mlp.linear_fc2.*", "vision_down"),
    ),
    Rule("vision_projection.encoder.*", "vision_projector"),
]


def read(tower: TypedConfig, projector: TypedConfig) -> Vision:
    if tower.raw("img_w") not in (None, tower.raw("img_h")):
        tower.object_to("img_w", tower.raw("img_w"))
    if (activation := model_config.name_of(tower.raw("activation_func"))) not in ("", "gelu"):
        tower.object_to("activation_func", activation)
    if projector.raw("projector_type") not in (None, "mcore_affine"):
        projector.object_to("projector_type", projector.raw("projector_type"))
    epsilon = tower.get("layernorm_epsilon", float, _NEMO_EPSILON)
    if epsilon not in (_EPSILON, _NEMO_EPSILON):
        tower.object_to("layernorm_epsilon", epsilon)
    values = {name: tower.raw(key) for key, name in _FIELDS.items()}
    found: Vision = tower.typed(TOWER, values, Vision)
    return found


def runs_as_original(tower: TypedConfig) -> bool:
    epsilon = tower.get("layernorm_epsilon", float, _NEMO_EPSILON)
    return epsilon != _NEMO_EPSILON and not tower.get("bias_activation_fusion", bool)


def held(vision: Vision) -> Vision:
    """NeMo has no field for the channels or the RoPE base."""
    return Vision(**{name: getattr(vision, name) for name in _FIELDS.values()})


def omni_config(a: Architecture, language: Values) -> Values:
    assert a.vision
    precision = {key: language[key] for key in ("params_dtype", "bf16", "fp16")}
    tower = {key: getattr(a.vision, name) for key, name in _FIELDS.items()} | {
        "_target_": "nemo.collections.vlm.llama4.model.vision.Llama4VisionConfig",
        "img_w": a.vision.image_size,
        "num_query_groups": a.vision.num_attention_heads,
        "kv_channels": a.vision.hidden_size // a.vision.num_attention_heads,
        # NeMo's defaults, an approximate GELU and 1e-6, are not the original model's.
        "bias_activation_fusion": False,
        "layernorm_epsilon": _EPSILON,
    }
    projector = {
        "_target_": "nemo.collections.vlm.vision.base.MultimodalProjectorConfig",
        "projector_type": "mcore_affine",
        "input_size": a.vision.vision_output_dim,
        "hidden_size": a.hidden_size,
        "ffn_hidden_size": a.hidden_size,
        "bias": False,
        "bias_activation_fusion": False,
    }
    return precision | {
        "_target_": OMNI_CONFIG,
        "language_transformer_config": language,
        TOWER: tower | precision,
        "vision_projection_config": projector | precision,
    }
