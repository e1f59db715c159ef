"""A NeMo 2 folder that holds only a LoRA adapter."""

from dataclasses import replace

from weightferry.containers.documents import read_yaml
from weightferry.errors import RefusedError
from weightferry.formats.interface import ReadOptions
from weightferry.formats.megatron import adapter, arguments, model_config, names
from weightferry.formats.nemo import folder, vision
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter
from weightferry.model.stated import Stated
from weightferry.storage import Location


def holds(location: Location, options: ReadOptions) -> bool:
    return location.is_dir() and (location / folder.WEIGHTS / "adapter_metadata.json").is_file()


def read(
    location: Location, base: Model | None, options: ReadOptions, findings: Findings
) -> Adapter:
    document = read_yaml(file := location / folder.CONTEXT / "model.yaml")
    peft = adapter.settings_of(document.get("model_transform"), file)
    # An adapter carries no settings along, so none of them is a reason to stop.
    described = folder.read_config(file, options, Findings(), vocab_size=1)
    config = Stated(document["config"], file)
    a, size = described.architecture, config.get("vocab_size", int)
    run = adapter.Run(peft, a, size, arguments.layout(config), always_halves=True)
    rules = [*names.RULES, *vision.RULES]
    found = adapter.from_weights(
        location / folder.WEIGHTS, run, base, findings, rules, folder.strip
    )

    canonical = model_config.name_of(peft.raw("_target_")) == adapter.CANONICAL
    if canonical and a.num_key_value_heads > 1 and any(w.role == "q" for w in found.updates):
        raise RefusedError(
            f"{location} is a {adapter.CANONICAL} on linear_q, linear_k and linear_v. NeMo adds "
            "their outputs end to end to a layer that interleaves them by group, so they are not "
            "updates of q, k and v. Train with LoRA, or in Megatron-Bridge."
        )
    return replace(found, where=location, family=described.family)
