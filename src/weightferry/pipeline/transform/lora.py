"""`--lora`: merges an adapter into the source."""

from dataclasses import replace

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError, some
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.adapter import Adapter, merge
from weightferry.model.edits import losses, scales, with_architecture
from weightferry.pipeline.adapters import read_for
from weightferry.pipeline.complete import tokenizers
from weightferry.pipeline.input import Input
from weightferry.proof.tokens import first_difference
from weightferry.side_files import of_tokenizer
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.side_files.tokenizer_config import portable
from weightferry.storage import Location


def merged(found: Input, location: Location) -> Model:
    model, findings, options = found.model, found.findings, ReadOptions(wants_adapter=True)
    if not (
        source := formats.of_adapter(location).reader().read_adapter(location, options, findings)
    ):
        raise UsageError(
            f"--lora {location} is not an adapter. Name a PEFT folder with adapter_config.json, or "
            "a checkpoint that NeMo 2 or Megatron-Bridge saved while training LoRA."
        )
    # An adapter that records nothing of its base saw the model as the adapter's dialect holds it.
    unrecorded = not source.dialect.adapters_record_base
    saw_the_source = unrecorded and source.dialect.name == found.source.dialect.name
    saw_an_export = unrecorded and not saw_the_source
    if saw_an_export and not losses(model.architecture, held := source.dialect.nearest(model)):
        model = with_architecture(model, held, findings)
    adapter = read_for(model, source, options, findings)
    if saw_an_export:
        _object_to_unknown_base(model, adapter, findings)
    if not saw_the_source:
        adapter = adapter.in_layout_of(model.architecture, findings)
    model = merge(model, adapter, findings)
    keeps_tokenizer = found.request.tokenizer or not adapter.files
    return model if keeps_tokenizer else _with_files(model, adapter, findings)


def _object_to_unknown_base(model: Model, adapter: Adapter, findings: Findings) -> None:
    """PEFT does not record whether it saw the original's weights, or an export of the source's."""
    from weightferry.dialects.hf import config

    if (original := config.original_of(model)) is None:
        return
    trained = {weight.role for weight in (*adapter.updates, *adapter.replaced)}
    if names := [e.multiplier for e in scales(original, model.architecture) if trained & e.roles]:
        findings.object_to(
            "lora_base",
            f"The source has the original model's {some(names)} multiplied into weights that "
            f"{adapter.where} trains. If the adapter was trained on the original, merge it into "
            "that instead: this merge is right only if it was trained on an export of the source.",
        )
    elif original.rope_interleaved != model.architecture.rope_interleaved and any(
        adapter.architecture.param(weight).rope for weight in adapter.tensors()
    ):
        findings.object_to(
            "lora_base",
            f"{adapter.where} trains rows that RoPE rotates, and an export of the source has "
            "those in another order than the original model. This merge is right only if the "
            "adapter was trained on the original. If it was trained on an export, merge it into "
            "that instead.",
        )


def _with_files(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """Training may have added tokens or a chat template."""
    trained, own = Tokenizer(adapter.files), Tokenizer(of_tokenizer(model.files))
    if (tokens := trained.size) and own.files and not first_difference(trained.files, own.files):
        return model  # the source's own tokenizer, saved again
    findings.note(
        f"Took {some(adapter.files)} from the adapter, since it was trained with them. To take "
        "another tokenizer, name it with --tokenizer."
    )
    if not tokens:
        return replace(model, files=model.files | adapter.files)
    if tokens > max(model.architecture.vocab_size, own.size or 0):
        findings.object_to(
            "vocab_size",
            f"The tokenizer of {adapter.where} has {tokens:,} tokens, but the embedding only "
            f"{model.architecture.vocab_size:,} rows.",
        )
    return tokenizers.with_files(model, portable(adapter.files, findings))
