"""Whether a side file that is a symbolic link may be followed.

A checkpoint from a stranger can hold `LICENSE -> ~/.cache/huggingface/token`. Its copy would then
be published with the output.
"""

import json
import os
import re
from pathlib import Path, PurePosixPath

from weightferry.containers.documents import MOST_JSON_BYTES
from weightferry.errors import DamagedError
from weightferry.side_files import known
from weightferry.side_files.sentencepiece_model import SentencePiece
from weightferry.side_files.vocabularies import TokenizerJson
from weightferry.storage import LocalPath, Location
from weightferry.tensors import Stored

# Credentials are JSON too, so a file must have one of the keys that its name implies.
_KEYS = {
    r"tokenizer_config\.json": r"tokenizer_class|model_max_length|added_tokens_decoder|"
    r"(bos|eos|unk|pad)_token|do_lower_case|chat_template",
    r"special_tokens_map\.json": r"(bos|eos|unk|pad|sep|cls|mask)_token|\w+_special_tokens",
    r"chat_template\.json": "chat_template",
    r"generation_config\.json": r"\w+_token_id|transformers_version|do_sample|temperature|top_[pk]|"
    r"max_length|max_new_tokens",
    r"\w*processor_config\.json": r"processor_class|\w+_(processor|extractor)_type|do_\w+",
    r"tekken\.json": "vocab",
    r"config_sentence_transformers\.json": "__version__|prompts",
    r"sentence_[\w-]+_config\.json": "max_seq_length|transformer_task",
    r"config\.json": r"model_type|pooling_mode\w*|in_features",  # of a module
}
_TEXTS = {
    r"merges\.txt|bpe\.codes": rb"\A(\xef\xbb\xbf)?#version",
    r"vocab\.txt": rb"(?m)^(\[UNK\]|<unk>)\r?$",
    r".*\.jinja": rb"\{%[^%]{0,200}\bmessages\b",
    r".*\.py": rb"(?m)^(class|def) \w+ ?[(:]",
    r".*\.safetensors": rb'(?s)\A.{4}\0{4}\{"',
    rf"tokenizer\.model|{known.TIKTOKEN.pattern}": rb"\A([A-Za-z0-9+/=]++ \d++\r?\n){256}",
}


def may_follow(file: Location, checkpoint: Location, name: str) -> bool:
    """`name` is what `file` would be copied as."""
    if not isinstance(file, LocalPath) or not isinstance(checkpoint, LocalPath):
        return True  # an archive with a link is refused, and buckets and the hub have none
    root, target = (Path(os.path.realpath(place.path)) for place in (checkpoint, file))
    if _is_inside(target, root) or _is_in_own_hub_cache(target, root):
        return True
    return file.is_file() and _is_what_its_name_says(file, PurePosixPath(name).name.lower())


def _is_inside(target: Path, root: Path) -> bool:
    """Hidden files such as `.env` and `.git/config` are no part of a checkpoint."""
    if not target.is_relative_to(root):
        return False
    parts = target.relative_to(root).parts
    stores_data = parts[:3] == (".git", "annex", "objects") or parts[:2] == (".dvc", "cache")
    return stores_data or not any(part.startswith(".") for part in parts)


def _is_in_own_hub_cache(target: Path, root: Path) -> bool:
    """A snapshot links to the blobs of its repository, or to those that the whole cache shares."""
    for snapshots in (folder for folder in root.parents if folder.name == "snapshots"):
        repository = snapshots.parent
        stores = repository / "blobs", repository.parent / "blobs"
        if "--" in repository.name and any(map(target.is_relative_to, stores)):
            return True
    return False


def _is_what_its_name_says(file: Location, name: str) -> bool:
    """A licence has no form to check, so it never passes."""
    if not 0 < file.size <= MOST_JSON_BYTES:
        return False
    content = Stored.bytes_of(file)
    if name == "tokenizer.json":
        try:
            return len(TokenizerJson.read(content).vocabulary) > 0
        except DamagedError:
            return False
    data = content.read().tobytes()
    if name.endswith(".json"):
        try:
            return _is_json_of_its_kind(json.loads(data), name)
        except (ValueError, RecursionError):
            return False
    if known.SENTENCEPIECE.fullmatch(name) and SentencePiece.read(data):
        return True
    return any(
        re.fullmatch(names, name) and re.search(text, data) for names, text in _TEXTS.items()
    )


def _is_json_of_its_kind(document: object, name: str) -> bool:
    if name == known.MODULES and isinstance(document, list):
        return all(isinstance(m, dict) and {"path", "type"} <= m.keys() for m in document)
    if not isinstance(document, dict):
        return False
    if "vocab" in name or name == "added_tokens.json":
        return all(isinstance(number, int) for number in document.values())
    wanted = next((keys for names, keys in _KEYS.items() if re.fullmatch(names, name)), None)
    return not document or any(wanted and re.fullmatch(wanted, key) for key in document)
