"""A family's own layers: a function of Megatron-Bridge, or a `ModuleSpec` that we spell out."""

from collections.abc import Iterator
from dataclasses import replace

from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings.model_config import name_of, named
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

NAME = "ModuleSpec"
ENGINE = "megatron.core.extensions.transformer_engine"
CORE = "megatron.core.transformer"
_CAUSAL = 2  # in the enum AttnMaskType
# What a spec has where it has nothing, as `_classes_in` gives it.
_EMPTY: list[object] = [None, ("", {}), ("IdentityOp", {}), ("IdentityFuncOp", {})]


def with_function(provider: Provider, path: str) -> Provider:
    """For a class that many families share. The function at `path` builds this family's layers."""
    return replace(
        provider,
        recognises=lambda cfg: name_of(cfg.raw("transformer_layer_spec")) == name_of(path),
        layer_specs=[name_of(path)],
        more_config=lambda model: {"transformer_layer_spec": named(path)},
    )


def with_post_norms(first_linear: str, **attention_parts: str) -> Values:
    """A layer with a norm after each branch. Each argument is the whole path of a class."""
    parts = {"linear_qkv": first_linear, "linear_proj": post_norms.LINEAR, **attention_parts}
    attention = _module(
        "attention.SelfAttention", {key: named(path) for key, path in parts.items()}
    )
    mask = {"_target_": f"{CORE}.enums.AttnMaskType", "_args_": [_CAUSAL]}
    mlp = {"linear_fc1": named(first_linear), "linear_fc2": named(post_norms.LINEAR)}
    add = "megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add"
    layer = {
        "self_attention": attention | {"params": {"attn_mask_type": mask}},
        "self_attn_bda": named(add),
        "mlp": _module("mlp.MLP", mlp),
        "mlp_bda": named(add),
    }
    return _module("transformer_layer.TransformerLayer", layer)


def _module(name: str, parts: Values) -> Values:
    return {
        "_target_": f"{CORE}.spec_utils.{NAME}",
        "module": named(f"{CORE}.{name}"),
        "submodules": {"_target_": f"{CORE}.{name}Submodules", **parts},
    }


def warnings(a: Architecture, writing: bool) -> Iterator[str]:
    yield from post_norms.warnings(a, writing)
    if writing:
        yield (
            "Megatron-Bridge has no layers for this model, so run_config.yaml spells them out, and "
            "Bridge saves only a part of that. To load a later checkpoint in Bridge, copy "
            "transformer_layer_spec into its run_config.yaml. weightferry reads it as it is."
        )


def is_in(cfg: TypedConfig, spec: Values) -> bool:
    """Whether a config has this spec.

    When Bridge saves one again, it adds every default and loses the parts of the MLP. The names of
    the tensors still show those.
    """
    return _classes_in(cfg.raw("transformer_layer_spec")) == _classes_in(spec)


def _classes_in(spec: object) -> object:
    if not isinstance(spec, dict):
        return None
    parts = {key: _classes_in(part) for key, part in spec.items() if key != "mlp"}
    return name_of(spec), {key: part for key, part in parts.items() if part not in _EMPTY}
