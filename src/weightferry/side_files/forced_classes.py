"""The model types for which transformers 5 ignores the class that a tokenizer's config names.

It loads Qwen's class instead, which takes only the vocabulary from the files and splits text by
its own rules, or else its generic class, which reads few kinds of file. A model of such a type
that was trained with another tokenizer would get other ids, or none.
"""

from typing import NamedTuple

from weightferry.containers.documents import Document
from weightferry.side_files.known import is_vocabulary
from weightferry.side_files.sentencepiece_model import Algorithm
from weightferry.side_files.tokenizer import END_OF_TEXT, Tokenizer


class _Forced(NamedTuple):
    classes: tuple[str, ...]  # the names that the configs of this type's own tokenizer have
    splits_at: str  # the regular expression of the class


def _qwen_pattern(letters: str, not_symbols: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|\p{{N}}|"
        rf" ?[^\s{not_symbols}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_QWEN2 = _Forced(("Qwen2Tokenizer",), _qwen_pattern(r"\p{L}", r"\p{L}"))
_QWEN3_5 = _Forced(
    ("Qwen2Tokenizer", "Qwen3_5Tokenizer"), _qwen_pattern(r"[\p{L}\p{M}]", r"\p{L}\p{M}")
)
FORCED = {"qwen2": _QWEN2} | dict.fromkeys(
    ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), _QWEN3_5
)
GENERIC_ONLY = {
    *("ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "granite", "minimax_m2"),
    *("ministral3", "mistral", "mistral3", "mixtral", "olmo3", "phi3"),
}


def is_overruled(tokenizer: Tokenizer, model_type: str | None) -> bool:
    """Whether transformers 5 would split text by other rules than the tokenizer's."""
    name = str(tokenizer.config.get("tokenizer_class"))
    has_code = "auto_map" in tokenizer.config  # which transformers leaves the choice to
    if not (forced := FORCED.get(model_type or "")) or has_code:
        return False
    match tokenizer.whole and tokenizer.whole.settings:
        case {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": rule}}, {"type": last}]},
        }:
            return (rule, last) != (forced.splits_at, "ByteLevel")
    if name.startswith(forced.classes):
        return False
    has_rules = "tokenizer_class" in tokenizer.config or "tokenizer.json" in tokenizer.files
    return has_rules and any(map(is_vocabulary, tokenizer.files))


def _is_unreadable(tokenizer: Tokenizer, model_type: str | None) -> bool:
    """Whether transformers 5 would load its generic class, and that cannot follow these files."""
    names = set(filter(is_vocabulary, tokenizer.files))
    if model_type not in GENERIC_ONLY or "auto_map" in tokenizer.config:
        return False
    if not names or names & {"tokenizer.json", "tekken.json"}:
        return False
    if model := tokenizer.sentencepiece:
        return model.algorithm == Algorithm.WORD or model.space_ends_a_word
    return "tokenizer.model" not in names


def would_fail(tokenizer: Tokenizer, model_type: str | None) -> bool:
    """Whether transformers 5 gives other ids, or none, if it knows the model's type."""
    return is_overruled(tokenizer, model_type) or _is_unreadable(tokenizer, model_type)


def settings_for_own_rules(tokenizer: Tokenizer) -> Document:
    """The keys with which the forced class takes tokenizer.json as it is.

    transformers asks a config's `trust_remote_code` only that. Whether to run code is up to the
    argument of that name, and a tokenizer without an `auto_map` has no code.
    """
    # The class would add its default for these tokens, and that has no row in the model.
    has_default = tokenizer.whole and END_OF_TEXT in tokenizer.whole.added_tokens
    defaults = () if has_default else ("unk", "eos", "pad")
    unstated = [key for name in defaults if (key := f"{name}_token") not in tokenizer.config]
    tokens = {key: tokenizer.special_tokens.get(key) for key in unstated}
    return {"trust_remote_code": True, **tokens}
