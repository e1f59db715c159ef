"""What Megatron-Bridge's classes with a tower have in common."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weightferry.dialects.common import tower_settings
from weightferry.dialects.megatron.bridge.provider import OpaqueNames
from weightferry.errors import DamagedError
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.model.rope import Llama3Scaling, YarnScaling
from weightferry.tensors import Tensor

# For a tower that transformers has under `model.`, and Bridge at the top.
UNDER_MODEL = OpaqueNames(to_bridge=[(r"^model\.", "")], to_hf=[("^", "model.")])
NOT_FOR_MULTIMODAL_ROPE = Llama3Scaling, YarnScaling


def multimodal_rope(*, interleaved: bool) -> Derived:
    def read(cfg: TypedConfig, features: Features) -> Values:
        return {"mrope_interleaved": interleaved}

    def write(a: Architecture) -> Values:
        return {"position_embedding_type": "mrope", "mrope_section": list(a.mrope_section or ())}

    return Derived(read, write)


def transformers_config(model_type: str, name: str, values: Values) -> Values:
    """A config object of transformers, as run_config.yaml holds one."""
    module = f"transformers.models.{model_type}.configuration_{model_type}"
    values = dict(values)
    if base := values.pop("rope_theta", None):  # Bridge passes on only the fields of the class
        values["rope_parameters"] = {"rope_theta": base}
    return {"_target_": f"{module}.{name}", **values}


def settings_of(model: Model) -> Values:
    """Those of the model's towers that no feature states."""
    return read_settings(TypedConfig(model.hf_config, "config.json"), model.architecture)


def read_settings(cfg: TypedConfig, a: Architecture) -> Values:
    """The inverse of `settings_of`, where Bridge has them under transformers' keys."""
    values = tower_settings.complete(a, cfg)
    if a.tower and tower_settings.VISION not in values:
        raise DamagedError(
            cfg.where,
            f"it has no {tower_settings.VISION}, which describes its tower",
            "Restore it.",
        )
    return values


def read_ids(cfg: TypedConfig, *keys: str) -> Values:
    return token_ids({key: cfg.raw(key) for key in keys}, *keys)


def token_ids(config: Mapping[str, Any], *keys: str) -> Values:
    """Those of these keys that the config gives as one id."""
    return {key: config[key] for key in keys if type(config.get(key)) is int}


def read_opaque(
    spelling: OpaqueNames, inventory: Inventory, names: Sequence[str]
) -> dict[Weight, Tensor]:
    weights = {}
    for name in names:
        weight = Weight(OpaqueTower.role, _renamed(name, spelling.to_hf))
        weights[weight] = _turned(spelling, name, inventory.take(name))
    return weights


def write_opaque(spelling: OpaqueNames, model: Model) -> dict[str, Tensor]:
    tower = {w.part: t for w, t in model.weights.items() if w.role == OpaqueTower.role}
    renamed = {_renamed(name, spelling.to_bridge): tensor for name, tensor in tower.items()}
    return {name: _turned(spelling, name, tensor) for name, tensor in renamed.items()}


def _renamed(name: str, renames: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _turned(spelling: OpaqueNames, name: str, tensor: Tensor) -> Tensor:
    is_transposed = name in spelling.transposed and len(tensor.shape) == 2
    return tensor.permute(1, 0) if is_transposed else tensor
