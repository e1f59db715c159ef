"""Recipes of tiny models. A module here is found by itself, and declares any of three tables.

A table maps a name to a `model_type` and the settings that differ from `support.sizes.SIZES`. A
model with a tower has `vision_config` among them, and its language model's under `text_config`.

- `RECIPES`: Megatron-LM's own script builds these, and transformers 4 knows their classes.
- `BRIDGE_RECIPES`: in Megatron, only Megatron-Bridge builds these.
- `MORE_RECIPES`: the judges of Megatron do not run these.
"""

import importlib
import pkgutil


def _declared(table):
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {
        name: recipe for module in modules for name, recipe in getattr(module, table, {}).items()
    }


RECIPES = _declared("RECIPES")
BRIDGE_RECIPES = _declared("BRIDGE_RECIPES")
MORE_RECIPES = _declared("MORE_RECIPES")
ALL_RECIPES = RECIPES | BRIDGE_RECIPES | MORE_RECIPES
