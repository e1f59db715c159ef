"""GLM-5.3-Flash: Kimi delta attention, pooled indexers, hyper-connections and a vision tower."""

from collections.abc import Iterator

from weightferry.dialects.common.tower_settings import VISION
from weightferry.dialects.megatron.blocks import hyper_connections, kimi_delta
from weightferry.dialects.megatron.bridge import towers
from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.settings.model_config import name_of, named
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.features import Layers

_MODULE = "megatron.bridge.models.glm5next.glm53flash_"
_STACK = _MODULE + "bridge.glm5next_hybrid_stack_spec"
_TOWER = "glm5_next_vision"
_LAYERS = "kimi_delta_layers"  # not a key of Bridge's: the letters of the pattern give it


def _of_letters(letters: str) -> Values:
    return {_LAYERS: [layer for layer, letter in enumerate(letters) if letter == "K"]}


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    return {"kimi_delta_layers": cfg.get(_LAYERS, Layers, ())}


def _more_config(model: Model) -> Values:
    values = towers.settings_of(model)
    tower = towers.transformers_config("glm5_next", "Glm5NextVisionConfig", values[VISION])
    return values | {
        VISION: tower,
        "spatial_merge_size": tower["spatial_merge_size"],
        # As in transformers, these are computed in float32.
        "mhc_keep_mappings_in_fp32": True,
        "dsa_indexer_k_norm_fp32": True,
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
    }


def _warnings(a: Architecture, writing: bool) -> Iterator[str]:
    if a.num_nextn_predict_layers:
        fate = "They start at zero" if writing else "The export leaves them out, as Bridge's does"
        yield (
            "Megatron runs the prediction layer on every residual stream, through "
            f"hyper-connections that the released model lacks. {fate}. The model's logits do not "
            "depend on them."
        )


GLM5_NEXT = Provider(
    classes=[_MODULE + "config.GLM53FlashModelConfig"],
    chosen_for=lambda a: a.tower == _TOWER,
    family=lambda a: "glm5_next",
    nesting=Nesting(
        _MODULE + "builder.GLM53FlashModelBuilder",
        _MODULE + "config.GLM53FlashTransformerConfig",
    ),
    layer_specs=[name_of(_STACK)],
    own_keys=["dsa_indexer_kpool", "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"],
    settings=[
        Fixed(tower=_TOWER),
        Derived(lambda _, f: {"stores_prediction_gates": f["num_nextn_predict_layers"] > 0}),
        Derived(_read_layers, lambda a: {"hybrid_stack_spec": named(_STACK)}),
        Carry("dsa_indexer_kpool", "index_kpool"),
        Carry("dsa_indexer_kpool_always_select_tail", "index_kpool_always_select_tail"),
        Switch("dsa_indexer_topk_freq", 1),  # this class would count the doubled layers
        kimi_delta.SETTINGS,
        hyper_connections.SETTINGS,
    ],
    more_config=_more_config,
    hf_config=towers.read_settings,
    mixer_letter=lambda a, layer: "K" if layer in a.kimi_delta_layers else "D",
    of_letters=_of_letters,
    warnings=_warnings,
    to_stored=hyper_connections.to_stored,
    from_stored=hyper_connections.from_stored,
    tower=("visual.",),
    opaque=towers.UNDER_MODEL,
)

PROVIDERS = [GLM5_NEXT]
