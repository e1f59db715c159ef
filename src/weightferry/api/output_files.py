"""Which side files an output gets, and in which form."""

import json
from collections.abc import Collection
from dataclasses import replace

from weightferry.containers.documents import json_bytes
from weightferry.formats import side_files
from weightferry.formats.interface import Output
from weightferry.formats.side_files import originals
from weightferry.formats.side_files.known import GENERATION
from weightferry.formats.tokenizer import Tokenizer
from weightferry.formats.tokenizer_config import portable
from weightferry.model import Findings, Model
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

Files = dict[str, Tensor]

_LOAD_THE_TOKENIZER = (
    "megatron",
    "nemo",
)  # from a folder of its own, and often with transformers 4


def choose(model: Model, source: str, target: str, findings: Findings) -> tuple[Model, Files]:
    """The model with the side files that reading the output will give, and the files to write."""
    if target.startswith(_LOAD_THE_TOKENIZER):
        adapted = portable(model.files, findings)
        if adapted is not model.files:
            adapted = originals.with_record(adapted, model.files)
        return model, adapted | (_model_type_of(model) if target != "nemo" else {})
    if target == "hf":
        # A model that began as a Hugging Face folder gets its own files back, byte for byte.
        if "model_type" not in model.hf_config:
            model = replace(model, files=portable(model.files, findings))
        _note_what_serving_lacks(model, is_export=source != "hf", findings=findings)
    return model, model.files


def unused_code(model: Model, output: Output) -> list[str]:
    """A model that changes its family loses its `auto_map`, and so needs none of that code."""
    config: object = model.hf_config
    for file in (file for file in output.files if file.name == "config.json"):
        if isinstance(written := file.extents[0].content, bytes):
            config = json.loads(written)
    return sorted(model.files.keys() - side_files.needed(model.files, config).keys())


def without(names: Collection[str], model: Model, written: Files) -> tuple[Model, Files]:
    kept = {name: file for name, file in model.files.items() if name not in names}
    return replace(model, files=kept), {n: file for n, file in written.items() if n not in names}


def _model_type_of(model: Model) -> Files:
    """transformers 5 trusts the class in a tokenizer's config only for some types of model.

    Mistral's and Phi-3's name Llama's class, which without this file would split text otherwise.
    """
    named, model_type = Tokenizer(model.files).config.get("tokenizer_class"), model.family
    if not str(named).startswith("LlamaTokenizer") or model_type in (None, "llama"):
        return {}
    return {"config.json": InMemory(json_bytes({"model_type": model_type}))}


def _note_what_serving_lacks(model: Model, *, is_export: bool, findings: Findings) -> None:
    if not side_files.of_tokenizer(model.files):
        findings.note("The output has no tokenizer. To serve it, add --tokenizer or --base.")
    if is_export and GENERATION not in model.files:
        findings.note(
            f"No generation config was found, so the output's stop tokens may be incomplete: a "
            f"chat model often has several. --base takes the original's {GENERATION}."
        )
