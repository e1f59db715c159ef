"""Lists the arguments and config fields of the installed Megatron-LM and Megatron-Bridge."""

from judges import serving  # isort: skip
from judges import bridge  # noqa: F401  (it makes both importable)  # isort: skip

import argparse
import dataclasses

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.mla_provider import MLAModelProvider
from megatron.bridge.training import config
from megatron.core.transformer import MLATransformerConfig
from megatron.training import arguments
from megatron.training.models.gpt import GPTModelConfig


def _plain(value):
    return value if isinstance(value, bool | int | float | str | None) else None


def argument_defaults():
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    return {name: _plain(value) for name, value in vars(parser.parse_args([])).items()}


def field_defaults():
    classes = GPTModelConfig, MLATransformerConfig, MLAModelProvider, GPTModelProvider
    return {f.name: _plain(f.default) for cls in classes for f in dataclasses.fields(cls)}


def flags():
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    return [flag for action in parser._actions for flag in action.option_strings]


def section_defaults():
    """Of the sections of Bridge's config that describe a run."""
    sections = {
        "train": config.TrainingConfig,
        "optimizer": config.OptimizerConfig,
        "scheduler": config.SchedulerConfig,
        "rng": config.RNGConfig,
        "ddp": config.DistributedDataParallelConfig,
    }
    return {
        name: {f.name: _plain(f.default) for f in dataclasses.fields(cls) if f.name[0] != "_"}
        for name, cls in sections.items()
    }


if __name__ == "__main__":
    serving.serve(argument_defaults, field_defaults, flags, section_defaults)
