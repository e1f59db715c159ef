"""Builds transformers' own classes from a config and files that are not on any disk."""

import json
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import transformers

from weightferry.containers.documents import Document, parsing
from weightferry.errors import RefusedError, UsageError, WeightferryError
from weightferry.side_files import of_tokenizer
from weightferry.side_files.known import GENERATION
from weightferry.tensors import Tensor


@contextmanager
def consulting(task: str, way_out: str) -> Iterator[None]:
    """Turns any error into a refusal, since transformers rejects input with errors of any class."""
    try:
        yield
    except (WeightferryError, MemoryError):
        raise
    except Exception as error:
        problem = " ".join(str(error).split())[:300]
        raise RefusedError(
            f"transformers {transformers.__version__} cannot {task} "
            f"({type(error).__name__}: {problem}). {way_out}"
        ) from error


def class_and_config(document: Document) -> tuple[Any, Any]:
    """Always transformers' own class: code that comes with a checkpoint is not run."""
    with consulting("build this model", "Upgrade it, or correct the config with --set."):
        model_class = getattr(transformers, document["architectures"][0])
        own = {k: v for k, v in deepcopy(document).items() if k not in ("auto_map", "model_type")}
        return model_class, model_class.config_class.from_dict(own)


def generation_config(files: Mapping[str, Tensor], config: Any) -> Any:
    if GENERATION not in files:
        return transformers.GenerationConfig.from_model_config(config)
    with parsing(GENERATION, "generation config"):
        return transformers.GenerationConfig.from_dict(
            json.loads(files[GENERATION].read().tobytes())
        )


def tokenize(text: str, files: Mapping[str, Tensor], config: Any) -> list[int]:
    way_out = "Pass --tokenizer with a folder or an hf:// model that has one."
    names = [name for name in of_tokenizer(files) if "/" not in name]
    if not names:
        raise UsageError(f"The checkpoint has no tokenizer. {way_out}")
    with tempfile.TemporaryDirectory() as folder, consulting("load the tokenizer", way_out):
        for name in names:
            data = files[name].read().tobytes()
            Path(folder, name).write_bytes(data.removeprefix(BOM_UTF8))
        # A family's own class would rebuild tokenizer.json in the way of that family's releases.
        tokenizer = (
            transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            if "tokenizer.json" in names
            else transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        )
        ids: list[int] = tokenizer(text, verbose=False)["input_ids"]
    return ids
