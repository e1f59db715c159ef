"""`load_transformers`: a ready model from any format, with nothing written to disk."""

from typing import Any, cast

from weightferry.api.checkpoint import AnySource, Checkpoint, without_refusals
from weightferry.api.lazy_weight import LazyWeight
from weightferry.errors import RefusedError, UsageError, some
from weightferry.options import SourceOptions
from weightferry.pipeline.dequantised import dequantised
from weightferry.proof.arrays import require
from weightferry.storage import is_address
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


def load_transformers(source: AnySource, **options: Any) -> Any:
    """The model in evaluation mode, as `from_pretrained` would load its conversion to `hf`.

    Source options say how to read it. Any other keyword, such as `dtype` or `device_map`, goes to
    `from_pretrained`. Weights are dequantised, unless a `quantization_config` is among them.
    """
    ours = {name: options.pop(name) for name in SourceOptions.__annotations__ if name in options}
    if is_address(source) and not is_address(ours.get("config") or ""):
        raise UsageError("config names a file. To change a setting, pass it as a keyword.")
    found = without_refusals(source, cast(SourceOptions, ours))
    require("load_transformers", "torch", "transformers")
    from weightferry.proof import transformers_model

    if "quantization_config" not in options:
        # transformers itself would put the scales of short blocks on the wrong codes.
        found = dequantised(found)
    checkpoint, wants_report = Checkpoint(found), options.pop("output_loading_info", False)
    if checkpoint.config.get("auto_map"):  # code that comes with a checkpoint is never run
        found.require_family("Loading a model that has code of its own")
    model_class, config = transformers_model.class_and_config(checkpoint.config)
    for name in [name for name in options if name not in _NOT_SETTINGS and hasattr(config, name)]:
        setattr(config, name, options.pop(name))  # as from_pretrained does when it reads a config
    if model_class.can_generate():
        generation = transformers_model.generation_config(
            (found.known_model or found.source.state).files, config
        )
        options.setdefault("generation_config", generation)
    with checkpoint.checked_weights() as weights:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: _Slice(weight) for name, weight in weights.items()},
            output_loading_info=True,
            **options,
        )
    missing = report["missing_keys"]
    if found.known_model and not found.known_model.architecture.has_tower:
        # A class that always has a tower builds one for a language model too, and never runs it.
        missing = [name for name in missing if ".visual." not in name]
    if missing:
        raise RefusedError(
            f"transformers would make up {some(sorted(missing))}, which {checkpoint.path} lacks "
            "under those names. Upgrade weightferry and transformers."
        )
    return (model, report) if wants_report else model
