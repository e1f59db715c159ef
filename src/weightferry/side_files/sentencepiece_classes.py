"""Gives a SentencePiece model that names no class what transformers needs for the model's own ids.

The classes of Llama and Gemma take only the pieces from the file, and split text by their rules.
"""

from typing import NamedTuple

from weightferry.containers.documents import Document
from weightferry.side_files import tokenizer_json
from weightferry.side_files.sentencepiece_model import Kind, SentencePiece
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory

# In both releases, this class leaves everything to SentencePiece. It reads the file spiece.model.
_PLAIN = "BertGenerationTokenizer"
_WITH_LLAMAS_KIND = ("llama", "mistral", "mixtral", "phi3")
_GEMMAS_FIRST_PIECES = ["<pad>", "<eos>", "<bos>", "<unk>"]  # transformers 4 assumes them


class Setup(NamedTuple):
    """The keys for tokenizer_config.json, and the further files that they need."""

    settings: Document
    files: dict[str, Tensor]


def for_lone_model(tokenizer: Tokenizer, model: SentencePiece, model_type: str) -> Setup:
    """A text starts with BOS only if the model is of the kind that its family was released with."""
    if model_type.startswith("gemma") and _is_like_gemmas(model):
        return _as_gemmas(tokenizer, model)
    if not tokenizer_json.can_hold(model):
        return _as_plain(tokenizer, model)
    # Not Llama's class, which in transformers 5 loses a space where a text starts with one.
    adds_bos = model_type.startswith(_WITH_LLAMAS_KIND) and is_like_llamas(model)
    built = tokenizer_json.from_sentencepiece(model, adds_bos=adds_bos)
    settings = tokenizer_json.CONFIG | _special_tokens(tokenizer, model)
    return Setup(settings, {"tokenizer.json": InMemory(built)})


def for_config(tokenizer: Tokenizer, model: SentencePiece) -> Setup:
    """For a model that has a config, whose options are those of the family's class."""
    if _is_like_gemmas(model):
        return _as_gemmas(tokenizer, model)
    if model.only_merges and model.byte_fallback:
        adds_bos = tokenizer.config.get("add_bos_token", is_like_llamas(model))
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": adds_bos}
        settings |= {} if model.adds_space else {"add_prefix_space": False}
        return Setup(settings | _special_tokens(tokenizer, model, "unk", "bos", "eos"), {})
    return _as_plain(tokenizer, model)


def is_like_llamas(model: SentencePiece) -> bool:
    has_start = model.special_tokens.get("bos_token") == "<s>"
    return model.only_merges and model.byte_fallback and model.adds_space and has_start


def _is_like_gemmas(model: SentencePiece) -> bool:
    has_layout = model.pieces[: len(_GEMMAS_FIRST_PIECES)] == _GEMMAS_FIRST_PIECES
    return model.only_merges and model.byte_fallback and not model.adds_space and has_layout


def _as_gemmas(tokenizer: Tokenizer, model: SentencePiece) -> Setup:
    settings: Document = {"add_bos_token": True}
    if tokenizer.id_of("<mask>") is None:  # transformers 5 would add it
        settings["mask_token"] = None
    # The class looks for these pieces before it has put SentencePiece's sign for each space.
    settings["added_tokens_decoder"] = {
        str(number): {"content": piece, "normalized": True, "special": False}
        for piece, number in model.of_kind(Kind.USER_DEFINED).items()
        if tokenizer_json.SPACE in piece
    }
    return Setup(settings | tokenizer.config | {"tokenizer_class": "GemmaTokenizer"}, {})


def _as_plain(tokenizer: Tokenizer, model: SentencePiece) -> Setup:
    tokens = _special_tokens(tokenizer, model, "unk", "pad", "bos", "eos", "sep")
    copy = {"spiece.model": tokenizer.files["tokenizer.model"]}
    return Setup({"tokenizer_class": _PLAIN, **tokens}, copy)


def _special_tokens(tokenizer: Tokenizer, model: SentencePiece, *defaults: str) -> Document:
    """A class would add those of its `defaults` that the file lacks, and they have no rows."""
    tokens = dict.fromkeys(f"{name}_token" for name in defaults)
    tokens |= model.special_tokens | tokenizer.special_tokens
    return {key: token for key, token in tokens.items() if key not in tokenizer.config}
