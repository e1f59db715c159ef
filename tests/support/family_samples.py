"""The samples that Megatron-Bridge wrote, of the model types that have a family."""

import functools

from support import samples
from weightferry.dialects.hf import families


@functools.cache
def by_name():
    return {
        name: folder
        for name, folder in samples.folders("families").items()
        if samples.about(folder)["model_type"] in families.by_model_type()
    }


def by_model_type():
    """The first sample of each."""
    return {samples.about(folder)["model_type"]: folder for folder in reversed(by_name().values())}


def of_the_current_bridge():
    """The others hold the same kinds of model, under the keys of an older release."""
    return {name: folder for name, folder in by_name().items() if not name.endswith("_v06")}
