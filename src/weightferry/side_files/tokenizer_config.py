"""Adapts tokenizer_config.json so that transformers 4 and 5 load it anywhere, with the same ids.

NeMo has transformers 4, which lacks some of what 5 saves. NeMo and Megatron also keep a tokenizer
in a folder without the model's config.json, so its own config has to name its class.
"""

import re
from typing import Any

from weightferry.containers.documents import Document, json_bytes, parsing
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.side_files import forced_classes, originals, sentencepiece_classes
from weightferry.side_files.known import TOKENIZER_CONFIG, is_vocabulary
from weightferry.side_files.sentencepiece_model import SentencePiece
from weightferry.side_files.tokenizer import END_OF_TEXT, Tokenizer
from weightferry.side_files.tokenizer_json import GENERIC, INPUTS, from_gpt2_files
from weightferry.side_files.vocabularies import data_of, shown
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

_CLASS, _CODE, _AUTO = "tokenizer_class", "auto_map", "AutoTokenizer"
_ONLY_IN_5 = ("TokenizersBackend", "Qwen3_5Tokenizer")
# In transformers 4, these ignore the file's post-processor and follow two keys that 5 never saves.
_ADD_BOS_BY_DEFAULT = {
    "CodeLlamaTokenizer": True,
    "CohereTokenizer": True,
    "GemmaTokenizer": True,
    "GPTNeoXTokenizer": False,
}


def portable(
    files: dict[str, Tensor], findings: Findings, model: Document | None = None
) -> dict[str, Tensor]:
    """`files` itself if their tokenizer loads as it is. Its vocabulary is never changed.

    `model` is the config.json that they came with, which may have chosen their class.
    """
    tokenizer, more = Tokenizer(files), dict[str, Tensor]()
    config = tokenizer.config
    try:
        with parsing(TOKENIZER_CONFIG, "tokenizer config"):
            stated = config | _class_from(model or {}, tokenizer)
            if stated != config:
                tokenizer = Tokenizer(files | {TOKENIZER_CONFIG: InMemory(json_bytes(stated))})
            settings = _class_settings(tokenizer)
            if TOKENIZER_CONFIG in files and (pieces := _classless_sentencepiece(tokenizer)):
                settings, more = sentencepiece_classes.for_config(tokenizer, pieces)
            adapted = stated | settings | _special_token_lists(config)
    except DamagedError as error:
        findings.warn(f"The tokenizer is copied as it is, and may not load. {error}")
        return files
    return _with_config(files | more if more else files, config, adapted, findings)


def beside_its_config(
    files: dict[str, Tensor], findings: Findings, model: Document
) -> dict[str, Tensor]:
    """As `portable`, for files that stay beside a config like `model` and so need name no class."""
    tokenizer = Tokenizer(files)
    if _names_a_class(tokenizer.config) or _special_token_lists(tokenizer.config):
        return portable(files, findings, model)
    return files


def for_model(files: dict[str, Tensor], model_type: str, findings: Findings) -> dict[str, Tensor]:
    """For a portable tokenizer that did not come with a model of this type."""
    return _with_own_rules(_with_class(files, model_type, findings), model_type, findings)


def _with_class(files: dict[str, Tensor], model_type: str, findings: Findings) -> dict[str, Tensor]:
    """Completes a SentencePiece model that has no config, as Megatron and NeMo keep it."""
    if TOKENIZER_CONFIG in files or not (pieces := _classless_sentencepiece(Tokenizer(files))):
        return files
    with parsing(shown(files["tokenizer.model"], "tokenizer.model"), "tokenizer file"):
        config, more = sentencepiece_classes.for_lone_model(Tokenizer(files), pieces, model_type)
    findings.note(
        f"Added {some([*more, TOKENIZER_CONFIG])}, so that transformers 4 and 5 both give the "
        "token ids of tokenizer.model."
    )
    return files | more | {TOKENIZER_CONFIG: InMemory(json_bytes(config))}


def without_class(model: Document) -> Document:
    """A model's config, without what it says of a tokenizer that has been replaced."""
    config = {key: value for key, value in model.items() if key != _CLASS}
    if isinstance(code := config.get(_CODE), dict):
        config[_CODE] = {key: value for key, value in code.items() if key != _AUTO}
    return config


def _names_a_class(config: Document) -> bool:
    return bool(config.get(_CLASS) or config.get(_CODE))


def _class_from(model: Document, tokenizer: Tokenizer) -> Document:
    """Where the tokenizer's config names no class, transformers asks the model's."""
    if _names_a_class(tokenizer.config):
        return {}
    match model:
        case {"tokenizer_class": str(name), "auto_map": {"AutoTokenizer": code}} if tokenizer.files:
            return {_CLASS: name, _CODE: {_AUTO: code}}
        case {"tokenizer_class": str(name)} if any(map(is_vocabulary, tokenizer.files)):
            return {_CLASS: name}
        case {"model_type": str(kind)} if kind.startswith("qwen"):
            # These two files do not say how a text is split, and GPT-2's class does it otherwise.
            has_pair = {"vocab.json", "merges.txt"} <= tokenizer.files.keys()
            if has_pair and "tokenizer.json" not in tokenizer.files:
                return {_CLASS: "Qwen2Tokenizer"}
    return {}


def _classless_sentencepiece(tokenizer: Tokenizer) -> SentencePiece | None:
    others = [name for name in tokenizer.files if is_vocabulary(name) and name != "tokenizer.model"]
    name = str(tokenizer.config.get(_CLASS) or "")
    if others or tokenizer.config.get(_CODE) or (name and not _needs_json(name)):
        return None
    return tokenizer.sentencepiece


def _needs_json(class_name: str) -> bool:
    return class_name.removesuffix("Fast") in (*_ONLY_IN_5, GENERIC.removesuffix("Fast"))


def _with_own_rules(
    files: dict[str, Tensor], model_type: str, findings: Findings
) -> dict[str, Tensor]:
    if not forced_classes.would_fail(tokenizer := Tokenizer(files), model_type):
        return files
    if not tokenizer.whole and (completed := _pair_with_json(tokenizer, findings)):
        files, tokenizer = completed, Tokenizer(completed)
    if not forced_classes.would_fail(tokenizer, model_type):
        return files
    if tokenizer.whole:
        adapted = tokenizer.config | forced_classes.settings_for_own_rules(tokenizer)
        return _with_config(files, tokenizer.config, adapted, findings)
    as_llama = " or pass --model llama, which is the same model" if model_type == "qwen2" else ""
    findings.object_to(
        "tokenizer_class",
        f"transformers 5 ignores the tokenizer's class for every {model_type} model, and only a "
        f"tokenizer.json can overrule that. With {some(sorted(filter(is_vocabulary, files)))} "
        "alone it would give other ids, or fail. Name a tokenizer that has the file with "
        f"--tokenizer{as_llama}.",
    )
    return files


def _pair_with_json(tokenizer: Tokenizer, findings: Findings) -> dict[str, Tensor] | None:
    """Adds what GPT-2's class would make of vocab.json and merges.txt, if it is their class."""
    files, config, names = tokenizer.files, tokenizer.config, ("vocab.json", "merges.txt")
    if not str(config.get(_CLASS)).startswith("GPT2Tokenizer") or not files.keys() >= {*names}:
        return None
    tokens = tokenizer.special_tokens
    ids = {token: tokenizer.id_of(token) for token in tokens.values()}
    vocab, merges = (bytes(data_of(files[name], name)) for name in names)
    with parsing(shown(files["merges.txt"], "merges.txt"), "tokenizer file"):
        built = from_gpt2_files(
            vocab,
            merges,
            special={token: number for token, number in ids.items() if number is not None},
            adds_space=bool(config.get("add_prefix_space")),
            bos=tokens.get("bos_token") if config.get("add_bos_token") else None,
        )
    findings.note("Built tokenizer.json from vocab.json and merges.txt, for transformers 5.")
    completed = {**files, "tokenizer.json": InMemory(built)}
    return _with_config(completed, config, tokens | config, findings)


def _with_config(
    files: dict[str, Tensor], config: Document, adapted: Document, findings: Findings
) -> dict[str, Tensor]:
    if not (changed := sorted(key for key in adapted if adapted[key] != config.get(key, ...))):
        return files
    findings.note(
        f"Set {some(changed, 12)} in {TOKENIZER_CONFIG}, so that transformers 4 and 5 both load "
        "the tokenizer in the output, with the same token ids."
    )
    return files | {TOKENIZER_CONFIG: InMemory(json_bytes(adapted))}


def portable_with_record(
    files: dict[str, Tensor], findings: Findings, model: Document
) -> dict[str, Tensor]:
    """For a framework that loads the tokenizer. Reading the output gives the original files."""
    adapted = portable(files, findings, model)
    return files if adapted is files else originals.with_record(adapted, files)


def own_class(tokenizer: Tokenizer) -> str | None:
    """The tokenizer's class, if that is defined by the code that its `auto_map` names."""
    name = tokenizer.config.get("tokenizer_class")
    in_code = str(tokenizer.config.get("auto_map") or "")
    return str(name) if name and re.search(rf"\.{re.escape(str(name))}(Fast)?'", in_code) else None


def _special_token_lists(config: Document) -> Document:
    """In transformers 5 `extra_special_tokens` is a list, and in 4 a table of named tokens."""
    if not isinstance(listed := config.get("extra_special_tokens"), list):
        return {}
    known = config.get("additional_special_tokens") or []
    return {
        "additional_special_tokens": known + [token for token in listed if token not in known],
        "extra_special_tokens": config.get("model_specific_special_tokens") or {},
    }


def _class_settings(tokenizer: Tokenizer) -> Document:
    config, has_json = tokenizer.config, "tokenizer.json" in tokenizer.files
    name = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    saved_by_5 = "backend" in config
    if own_class(tokenizer) or (config.get("auto_map") and not name):
        return {}  # its own code decides
    if not name or (not has_json and _needs_json(name)):
        return _for_unnamed_class(tokenizer)
    if not has_json:
        return {}
    if name in _ONLY_IN_5:
        return _as_generic(tokenizer)
    # With `add_prefix_space`, Llama's class in transformers 4 can only start from tokenizer.model.
    lacks_model = "tokenizer.model" not in tokenizer.files
    needs_model = lacks_model and config.get("add_prefix_space") is not None
    if name == "LlamaTokenizer" and (saved_by_5 or needs_model):
        return _as_generic(tokenizer) | {"padding_side": config.get("padding_side", "left")}
    if name in _ADD_BOS_BY_DEFAULT and saved_by_5:
        bos, eos = _adds_bos_and_eos(_settings(tokenizer).get("post_processor"))
        if name == "GPTNeoXTokenizer" and (bos or eos):  # in 5 it ignores the file and the keys
            return _as_generic(tokenizer)
        stated = config.get("add_bos_token", _ADD_BOS_BY_DEFAULT[name]), config.get("add_eos_token")
        if (bos, eos) != tuple(map(bool, stated)):
            return {"add_bos_token": bos, "add_eos_token": eos}
    return {}


def _for_unnamed_class(tokenizer: Tokenizer) -> Document:
    """transformers would take the class, and its special tokens, from the model's config.json."""
    files, tokens = tokenizer.files, tokenizer.special_tokens
    ends = {
        key: tokens.get(key) for key in ("bos_token", "eos_token") if key not in tokenizer.config
    }
    if "tokenizer.json" in files:
        if _is_like_gpt2(tokenizer):
            return {"tokenizer_class": "GPT2Tokenizer"} | ends
        return _as_generic(tokenizer) | ends
    if "vocab.json" in files and "merges.txt" in files:
        # The class would otherwise add its own unknown token, which has no row in the model.
        lacks = tokenizer.id_of(END_OF_TEXT) is None and "unk_token" not in tokenizer.config
        unknown = {"unk_token": tokens.get("eos_token")} if lacks else {}
        return {"tokenizer_class": "GPT2Tokenizer"} | ends | unknown
    return {}


def _is_like_gpt2(tokenizer: Tokenizer) -> bool:
    match _settings(tokenizer):
        case {
            "normalizer": None,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, **options},
            "model": model,
        }:
            plain = options.get("use_regex", True) and not model.get("ignore_merges")
            return bool(plain and tokenizer.whole and END_OF_TEXT in tokenizer.whole.added_tokens)
    return False


def _as_generic(tokenizer: Tokenizer) -> Document:
    inputs = tokenizer.config.get("model_input_names", INPUTS)
    settings = {"tokenizer_class": GENERIC, "model_input_names": inputs}
    match _settings(tokenizer):
        case {"pre_tokenizer": {"add_prefix_space": bool(adds)}}:
            settings["add_prefix_space"] = adds  # transformers 4 lets the config override the file
    return settings


def _settings(tokenizer: Tokenizer) -> Document:
    return tokenizer.whole.settings if tokenizer.whole else {}


def _adds_bos_and_eos(processor: Any) -> tuple[bool, bool]:
    match processor:
        case {"type": "TemplateProcessing", "single": pieces}:
            return "SpecialToken" in pieces[0], "SpecialToken" in pieces[-1]
        case {"type": "Sequence", "processors": steps}:
            added = [_adds_bos_and_eos(step) for step in steps]
            return any(bos for bos, _ in added), any(eos for _, eos in added)
    return False, False
