"""`--lora`: merges an adapter into the source."""

from dataclasses import replace

from weightferry import formats
from weightferry.api import tokenizers
from weightferry.api.adapters import is_adapter, read_for
from weightferry.errors import DamagedError, RefusedError, UsageError, some
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.formats.tokenizer import Tokenizer
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter, merge
from weightferry.model.architecture import SCALES
from weightferry.model.restating import folded_scales, losses, restate
from weightferry.storage import Location


def merged(
    model: Model,
    source_format: str,
    location: Location,
    findings: Findings,
    *,
    keep_tokenizer: bool,
) -> Model:
    if (location / "adapter_config.json").is_file():  # whatever else the folder holds
        entry = formats.named("hf")
    elif not is_adapter(entry := formats.detect(location), location, ReadOptions()):
        raise UsageError(
            f"--lora {location} is not an adapter. Name a PEFT folder with adapter_config.json, or "
            "a checkpoint that NeMo 2 or Megatron-Bridge saved while training LoRA."
        )
    held = entry.load().nearest(model, WriteOptions())
    if entry.name == "hf" and not losses(model.architecture, held):
        model = restate(model, held, findings)  # the weights as peft saw them, scales included
    adapter = read_for(model, entry, location, ReadOptions(), findings)
    if entry.name == "hf" and source_format != "hf":
        _object_to_folded_scales(model, adapter, findings)
    model = merge(model, adapter.in_layout_of(model.architecture, findings), findings)
    return model if keep_tokenizer or not adapter.files else _with_files(model, adapter, findings)


def _object_to_folded_scales(model: Model, adapter: Adapter, findings: Findings) -> None:
    """PEFT does not record whether it saw the original's weights, or these with scales in them."""
    from weightferry.formats.hf import config

    try:
        _, original = config.read(model.hf_config, config.NAME)
    except (DamagedError, RefusedError):  # nothing describes an original
        return
    trained = {weight.role for weight in (*adapter.updates, *adapter.replaced)}
    folded = folded_scales(original, model.architecture)
    if names := [name for name in folded if trained.intersection(SCALES[name])]:
        findings.object_to(
            "lora_base",
            f"The source has the original model's {some(names)} multiplied into weights that "
            f"{adapter.where} trains. If the adapter was trained on the original, merge it into "
            "that instead: this merge is right only if it was trained on an export of the source.",
        )


def _with_files(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """Training may have added tokens or a chat template."""
    findings.note(f"Took {some(adapter.files)} from the adapter. --tokenizer chooses others.")
    if not (tokens := Tokenizer(adapter.files).size):
        return replace(model, files=model.files | adapter.files)
    if tokens > max(model.architecture.vocab_size, Tokenizer(model.files).size or 0):
        findings.object_to(
            "vocab_size",
            f"The tokenizer of {adapter.where} has {tokens:,} tokens, but the embedding only "
            f"{model.architecture.vocab_size:,} rows.",
        )
    return tokenizers.with_files(model, adapter.files)
