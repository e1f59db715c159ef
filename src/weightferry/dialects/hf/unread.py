"""What a folder says about its model beyond what the family's class in transformers reads.

The family's class defines the model, so ordinarily a key that it ignores changes nothing. That is
no longer so once the config points to another class, or to code of its own.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from weightferry.containers.documents import Document
from weightferry.dialects.hf.family import Family
from weightferry.errors import show
from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.unknown_settings import is_set, speaks_of_function

# These change the function too, although the words of their names do not say so.
_HF_WORDS = re.compile(r"layer_types|dim_model_base|parallel_(attn|block)|temperature_tuning|neox")

# For these keys, a value that is set can still mean that the feature is not in use.
_IDLE: dict[str, Callable[[Any, Document], bool]] = {
    "layer_types": lambda value, _: _all_are(value, "full_attention"),
    "no_rope_layers": lambda value, _: _all_are(value, 1),
    "no_rope_layer_interval": lambda _, config: bool(config.get("no_rope_layers")),
    "sliding_window": lambda _, config: config.get("use_sliding_window") is False,
    "max_window_layers": lambda _, config: not config.get("use_sliding_window"),
}
# And for these, it is `false` that changes the model.
_USUALLY_ON = re.compile(r"(use|apply)_(rope|rotary)|neox|norm_before|pre_norm")


def may_change_function(key: str) -> bool:
    return speaks_of_function(key) or bool(_HF_WORDS.search(key))


def own_code(cfg: TypedConfig, family: Family) -> str | None:
    """With `trust_remote_code`, transformers builds the class that `auto_map` names."""
    for auto_class, named in cfg.get("auto_map", dict[str, Any], {}).items():
        # A fine-tune can refer to the code of its base, as `org/model--module.Class`.
        module, _, name = str(named).rpartition("--")[2].rpartition(".")
        released = module == family.released_module and name.startswith(family.class_stem)
        if auto_class.startswith("AutoModel") and not released:
            return (
                f"{cfg.where} names code of its own in auto_map, {show(named)}. weightferry "
                f"runs no code, and transformers' {family.causal_class} may compute something else."
            )
    return None


def without_keys_of_other_class(
    config: Document, cfg: TypedConfig, family: Family, known: Collection[str]
) -> Document:
    """Object to the settings of another class, if the config was written for one."""
    if _is_written_for(config, family):
        return config
    unread = [key for key in config if key not in known and may_change_function(key)]
    for key in unread:
        if not _is_idle(key, value := cfg.raw(key), config):
            cfg.findings.object_to(
                key,
                f"{cfg.where} has {key} = {show(value)}. The family {family.model_type} has no "
                "such setting, so the output may compute something else.",
            )
    return {key: value for key, value in config.items() if key not in unread}


def _is_written_for(config: Document, family: Family) -> bool:
    """transformers chooses the class by `model_type`, and vLLM by `architectures`."""
    same_type = str(config.get("model_type")).lower() == family.model_type
    classes = str(config.get("architectures") or family.class_stem)
    return same_type and family.class_stem.lower() in classes.lower()


def _is_idle(key: str, value: Any, config: Document) -> bool:
    if not is_set(key, value):
        return not (value is False and _USUALLY_ON.search(key))
    return key in _IDLE and _IDLE[key](value, config)


def _all_are(values: Any, wanted: object) -> bool:
    return isinstance(values, list) and all(value == wanted for value in values)
