"""Qwen4's releases cut each table of n-gram embeddings by rows, as one is too large for a file."""

import re
from collections.abc import Collection

from weightferry.containers.documents import Document
from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rules import require_one_dtype
from weightferry.mapping.settings import Values
from weightferry.tensors import Tensor, concat

_TABLE = "ngram_embedding.weight"
_SHARD = re.compile(r"(.*\.)ngram_embedding\.shard_(\d{1,6})\.weight")
_UNCUT = PRIVATE + "whole_ngram_tables"
PARTS = "split_ngram_parts"
_DEFAULT_PARTS = 512


def seen_in_names(names: Collection[str]) -> Values:
    return {_UNCUT: any(name.endswith(_TABLE) for name in names)}


def joined(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Shards that do not make a table stay as they are, so that the reader names them."""
    tables: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, tensors)):
        tables.setdefault(match[1] + _TABLE, {})[int(match[2])] = match[0]
    tensors = dict(tensors)
    for table, names in tables.items():
        widths = {tensors[name].shape[1:] for name in names.values()}
        is_whole = max(names) == len(names) - 1 and len(widths) == 1 and widths != {()}
        if is_whole and table not in tensors:
            shards = [tensors.pop(names[number]) for number in sorted(names)]
            require_one_dtype(table, shards)
            tensors[table] = concat(shards)
    return tensors


def cut(tensors: dict[str, Tensor], config: Document) -> dict[str, Tensor]:
    """As transformers cuts them: all shards but the last have the same number of rows."""
    if config.get(_UNCUT):
        return tensors
    stated = config.get(PARTS)
    parts = stated if type(stated) is int and stated > 0 else _DEFAULT_PARTS
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(_TABLE)]:
        table = tensors.pop(name)
        rows, step = table.shape[0], -(-table.shape[0] // parts)
        for number, start in enumerate(range(0, rows, step)):
            shard = name.removesuffix("weight") + f"shard_{number}.weight"
            tensors[shard] = table.narrow(0, start, min(step, rows - start))
    return tensors
