"""Adapts tokenizer_config.json so that transformers 4 and 5 load it anywhere, with the same ids.

NeMo has transformers 4, which lacks some of what 5 saves. NeMo and Megatron also keep a tokenizer
in a folder without the model's config.json, so its own config has to name its class.
"""

import re
from typing import Any

from weightferry.containers.documents import Document, json_bytes, parsing
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.side_files import forced_classes, of_tokenizer, originals
from weightferry.side_files.known import TOKENIZER_CONFIG
from weightferry.side_files.tokenizer import END_OF_TEXT, Tokenizer
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

# In both releases, this class takes tokenizer.json as it is.
_GENERIC = "PreTrainedTokenizerFast"
_ONLY_IN_5 = ("TokenizersBackend", "Qwen3_5Tokenizer")
# Where no file names a class, transformers takes the model's. Those of these read SentencePiece.
_SENTENCEPIECE_MODELS = ("llama", "mistral", "mixtral", "gemma", "phi3")
# In both releases, this class leaves everything to SentencePiece. It reads the file spiece.model.
_PLAIN_SENTENCEPIECE = "BertGenerationTokenizer"
# In transformers 4, these ignore the file's post-processor and follow two keys that 5 never saves.
_ADD_BOS_BY_DEFAULT = {
    "CodeLlamaTokenizer": True,
    "CohereTokenizer": True,
    "GemmaTokenizer": True,
    "GPTNeoXTokenizer": False,
}


def portable(files: dict[str, Tensor], findings: Findings) -> dict[str, Tensor]:
    """`files` itself if their tokenizer loads as it is. Only its config is ever changed."""
    tokenizer = Tokenizer(files)
    config = tokenizer.config
    try:
        with parsing(TOKENIZER_CONFIG, "tokenizer config"):
            adapted = config | _class_settings(tokenizer) | _special_token_lists(config)
    except DamagedError as error:
        findings.warn(f"The tokenizer is copied as it is, and may not load. {error}")
        return files
    return _with_config(files, config, adapted, findings)


def for_model(files: dict[str, Tensor], model: Document, findings: Findings) -> dict[str, Tensor]:
    """Names a class for a lone SentencePiece file, if that of the `model` config cannot read it."""
    is_alone = of_tokenizer(files).keys() == {"tokenizer.model"}
    has_class = model.get("tokenizer_class") or "AutoTokenizer" in str(model.get("auto_map"))
    if not is_alone or has_class or str(model["model_type"]).startswith(_SENTENCEPIECE_MODELS):
        return files
    if not (tokenizer := Tokenizer(files)).size:
        return files
    # The class would add those of its default tokens that the file lacks, and they have no rows.
    usual = {"unk_token": "<unk>", "pad_token": "<pad>"}
    present = {key: token for key, token in usual.items() if tokenizer.id_of(token) is not None}
    tokens = dict.fromkeys((*usual, "bos_token", "eos_token", "sep_token"))
    tokens |= present | tokenizer.special_tokens
    config = {"tokenizer_class": _PLAIN_SENTENCEPIECE, **tokens}
    return _with_config(files | {"spiece.model": files["tokenizer.model"]}, {}, config, findings)


def with_own_rules(
    files: dict[str, Tensor], model_type: str, findings: Findings
) -> dict[str, Tensor]:
    """For a tokenizer that did not come with a model of this type."""
    if not forced_classes.is_overruled(tokenizer := Tokenizer(files), model_type):
        return files
    if tokenizer.whole:
        adapted = tokenizer.config | forced_classes.settings_for_own_rules(tokenizer)
        return _with_config(files, tokenizer.config, adapted, findings)
    as_llama = " or pass --model llama, which is the same model" if model_type == "qwen2" else ""
    findings.object_to(
        "tokenizer_class",
        f"transformers 5 splits text by Qwen's rules for every {model_type} model, and only a "
        "tokenizer.json can overrule that. This tokenizer has other rules and no such file, so it "
        f"would give other ids. Name one that has the file with --tokenizer{as_llama}.",
    )
    return files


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


def portable_with_record(files: dict[str, Tensor], findings: Findings) -> dict[str, Tensor]:
    """For a framework that loads the tokenizer. Reading the output gives the original files."""
    adapted = portable(files, findings)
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
    if not name or (not has_json and name in (*_ONLY_IN_5, _GENERIC.removesuffix("Fast"))):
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
    if "tokenizer.model" in files and TOKENIZER_CONFIG in files and tokenizer.size:
        family = "Gemma" if tokens.get("bos_token") == "<bos>" else "Llama"
        return {"tokenizer_class": f"{family}Tokenizer"}
    return {}


def _is_like_gpt2(tokenizer: Tokenizer) -> bool:
    match _settings(tokenizer):
        case {
            "normalizer": None,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, **options},
            "model": model,
        }:
            plain = options.get("use_regex", True) and not model.get("ignore_merges")
            return bool(plain) and tokenizer.id_of(END_OF_TEXT) is not None
    return False


def _as_generic(tokenizer: Tokenizer) -> Document:
    # transformers 4 would add `token_type_ids`, which `generate` refuses.
    inputs = tokenizer.config.get("model_input_names", ["input_ids", "attention_mask"])
    settings = {"tokenizer_class": _GENERIC, "model_input_names": inputs}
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
