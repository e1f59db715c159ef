"""Refusals about tokenizers that would not load, or would give other ids."""

import json

from advice.following import Refused


def _with_wordpiece(make, source):
    (folder := make.new()).mkdir()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    command = make.convert(source, "--tokenizer", folder)
    return Refused(command, {"--tokenizer": make.tokenizer(9)})


def class_that_transformers_5_ignores(make):
    return _with_wordpiece(make, make.mixtral())


def class_that_transformers_5_replaces_with_qwens(make):
    return _with_wordpiece(make, make.converted(make.llama(), "hf", model="qwen2"))
