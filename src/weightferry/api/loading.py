"""`load_transformers`: a ready model from any format, with nothing written to disk."""

import os
from dataclasses import replace
from typing import Any

from weightferry.api.checkpoint import Checkpoint, reading_of
from weightferry.api.lazy_weight import LazyWeight
from weightferry.api.options import SourceOptions
from weightferry.api.reading import Reading
from weightferry.errors import RefusedError, UsageError, some
from weightferry.proof.arrays import require
from weightferry.storage import Address
from weightferry.tensors import DType

_NOT_SETTINGS = ("dtype", "quantization_config")  # a config has them, but they say how to load


class _Slice:
    """What transformers loads from: as with safetensors, indexing reads."""

    def __init__(self, weight: LazyWeight) -> None:
        self._weight = weight

    def __getitem__(self, index: Any) -> Any:
        return self._weight[index].torch()

    def get_shape(self) -> list[int]:
        return list(self._weight.shape)

    def get_dtype(self) -> str:
        return DType[self._weight.dtype].code


def load_transformers(source: Address | Checkpoint, **options: Any) -> Any:
    """The model in evaluation mode, as `from_pretrained` would load its conversion to `hf`.

    Source options say how to read it. Any other keyword, such as `dtype` or `device_map`, goes to
    `from_pretrained`. FP8 weights are dequantised, unless a `quantization_config` is among them.
    """
    ours = {name: options.pop(name) for name in SourceOptions.__annotations__ if name in options}
    if not isinstance(ours.get("config") or "", str | os.PathLike):
        raise UsageError("config names a file. To change a setting, pass it as a keyword.")
    reading = reading_of(source, **ours)
    require("load_transformers", "torch", "transformers")
    from weightferry.proof import transformers_model

    if reading.model.fp8 and "quantization_config" not in options:
        reading = _dequantised(reading)
    checkpoint, wants_report = Checkpoint(reading), options.pop("output_loading_info", False)
    model_class, config = transformers_model.class_and_config(checkpoint.config)
    for name in [name for name in options if name not in _NOT_SETTINGS and hasattr(config, name)]:
        setattr(config, name, options.pop(name))  # as from_pretrained does when it reads a config
    if model_class.can_generate():
        generation = transformers_model.generation_config(reading.model.files, config)
        options.setdefault("generation_config", generation)
    with checkpoint.checked_weights() as weights:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: _Slice(weight) for name, weight in weights.items()},
            output_loading_info=True,
            **options,
        )
    if missing := report["missing_keys"]:
        raise RefusedError(
            f"transformers would make up {some(sorted(missing))}, which {checkpoint.path} lacks "
            "under those names. Upgrade weightferry and transformers."
        )
    return (model, report) if wants_report else model


def _dequantised(reading: Reading) -> Reading:
    """transformers itself would put the scales of short blocks on the wrong codes."""
    model = reading.model
    config = {"torch_dtype": model.hf_config.get("dtype") or str(model.dtype)} | model.hf_config
    plain = replace(model, fp8=None, hf_config=config)
    return replace(reading, source=replace(reading.source, model=plain))
