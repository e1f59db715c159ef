"""A LoRA run: the names that peft gives in training, and the settings that a trainer records."""

import re

from weightferry.containers.documents import read_json
from weightferry.dialects.hf import adapter_config
from weightferry.dialects.hf.adapter import PREFIX, WRAPPED
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.formats.trainers import model_files
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor

_VERL_SETTINGS = "lora_train_meta.json"
# In training, the adapter's own name follows each of these, as in `lora_A.default.weight`.
_ADAPTER_PART = re.compile(r"(\.lora_\w+|\.modules_to_save)(?:\.(?!weight$|bias$)([^.]+))?")


def split(
    tensors: dict[str, Tensor], folder: Location
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's tensors as transformers names them, and the adapter's as peft saves them.

    Either may be absent: most trainers leave the frozen model out.
    """
    if not any(name.startswith(PREFIX) for name in tensors):
        return tensors, {}
    matches = {name: _ADAPTER_PART.search(name) for name in tensors}
    adapters = sorted({match[2] for match in matches.values() if match and match[2]})
    if len(adapters) > 1 or not any(".lora_" in name for name in tensors):
        found = f"several adapters ({some(adapters)})" if adapters[1:] else "no LoRA adapter"
        raise RefusedError(
            f"{folder} is of a model that peft wraps, and holds {found}. Load it with peft, and "
            "save the adapter that you want."
        )
    saved = {name: _ADAPTER_PART.sub(r"\1", name) for name in tensors}
    adapted = [name.partition(".lora_A.")[0] for name in tensors if ".lora_A." in name]
    if not adapted or not all(f"{module}{WRAPPED}.weight" in tensors for module in adapted):
        return {}, {saved[name]: tensor for name, tensor in tensors.items()}
    model = {
        name.removeprefix(PREFIX).replace(WRAPPED, "").replace(".original_module", ""): tensor
        for name, tensor in tensors.items()
        if not matches[name]
    }
    return model, {saved[name]: tensor for name, tensor in tensors.items() if matches[name]}


def state_dict(tensors: dict[str, Tensor], folder: Location, findings: Findings) -> StateDict:
    """The adapter as if it were in a PEFT folder."""
    places = list(model_files.places(folder))
    files = (place / name for name in (adapter_config.NAME, _VERL_SETTINGS) for place in places)
    if not (file := next((file for file in files if file.is_file()), None)):
        raise DamagedError(
            folder,
            "it holds a LoRA adapter, but nothing records the adapter's alpha",
            f"Put the run's {adapter_config.NAME} there. LoraConfig.save_pretrained writes one.",
        )
    document = read_json(file)
    if file.name == _VERL_SETTINGS and not document.get("lora_alpha"):
        raise DamagedError(file, "it has no lora_alpha", "Add the value that the run had.")
    return StateDict(
        where=folder,
        configs={adapter_config.NAME: ConfigFile(document, file)},
        tensors=tensors,
        files=model_files.tokenizer_near(folder, findings),
    )
