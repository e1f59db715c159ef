"""`--lora`: merges an adapter into the source."""

from dataclasses import replace

from weightferry import formats
from weightferry.api import tokenizers
from weightferry.api.adapters import is_adapter, read_for
from weightferry.errors import UsageError, some
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.formats.side_files import of_tokenizer
from weightferry.formats.tokenizer import Tokenizer
from weightferry.formats.tokenizer_config import portable
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter, merge
from weightferry.model.architecture import SCALES
from weightferry.model.restating import folded_scales, losses, restate
from weightferry.proof.tokens import first_difference
from weightferry.storage import Location

_ROTATED = {"q", "k", "q_up", "kv_down"}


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
    as_stored = entry.name == source_format == "hf"  # peft saw these very weights
    peft_on_export = entry.name == "hf" and not as_stored
    if peft_on_export:
        held = entry.load().nearest(model, WriteOptions())
        if not losses(model.architecture, held):
            model = restate(model, held, findings)  # the weights as peft saw them, scales included
    adapter = read_for(model, entry, location, ReadOptions(), findings)
    if peft_on_export:
        _object_to_unknown_base(model, adapter, findings)
    if not as_stored:
        adapter = adapter.in_layout_of(model.architecture, findings)
    model = merge(model, adapter, findings)
    return model if keep_tokenizer or not adapter.files else _with_files(model, adapter, findings)


def _object_to_unknown_base(model: Model, adapter: Adapter, findings: Findings) -> None:
    """PEFT does not record whether it saw the original's weights, or an export of the source's."""
    from weightferry.formats.hf import config

    if (original := config.original_of(model)) is None:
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
    elif original.rope_interleaved != model.architecture.rope_interleaved and trained & _ROTATED:
        findings.object_to(
            "lora_base",
            f"An export of the source orders the RoPE rows that {adapter.where} trains otherwise "
            "than the original model. If the adapter was trained on such an export, merge it into "
            "that instead: this merge is right only if it was trained on the original.",
        )


def _with_files(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """Training may have added tokens or a chat template."""
    trained, own = Tokenizer(adapter.files), Tokenizer(of_tokenizer(model.files))
    tokens, same_pad = trained.size, trained.special_tokens == own.special_tokens
    if tokens and own.files and same_pad and not first_difference(trained.files, own.files):
        return model  # the source's own tokenizer, saved again
    findings.note(f"Took {some(adapter.files)} from the adapter. --tokenizer chooses others.")
    if not tokens:
        return replace(model, files=model.files | adapter.files)
    if tokens > max(model.architecture.vocab_size, own.size or 0):
        findings.object_to(
            "vocab_size",
            f"The tokenizer of {adapter.where} has {tokens:,} tokens, but the embedding only "
            f"{model.architecture.vocab_size:,} rows.",
        )
    return tokenizers.with_files(model, portable(adapter.files, findings))
