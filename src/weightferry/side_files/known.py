"""The names under which transformers and its neighbours save what is not a weight.

These are whole names and not globs. People keep training data, scripts and keys beside a model,
under names such as `tokenized_train.jsonl`, `reward.model` and `license.key`.
"""

import re

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION = "generation_config.json"
MODULES = "modules.json"  # of sentence-transformers
TEMPLATES = "additional_chat_templates"

# A processor or a RAG model keeps each further tokenizer in a folder.
_TOKENIZER_FOLDERS = tuple(
    f"{use}_tokenizer"
    for use in ("bpe", "char", "decoder", "generator", "protein", "qformer", "question_encoder")
)
# The folders to look in, each with the entry that shows it to be a framework's and not the user's.
FOLDERS = {
    **{name: name for name in (TEMPLATES, *_TOKENIZER_FOLDERS)},
    "language_model": "alphabet.json",
    "speaker_embeddings": "speaker_embeddings_path.json",
}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


SENTENCEPIECE = _any_of(
    r"(tokenizer|spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe)\.model",
    r"tokenizer\.model\.v\d+(m\d+)?",  # Mistral's
    r"(source|target)\.spm",
)
TIKTOKEN = _any_of(r"tiktoken\.model", r"[\w.-]+\.tiktoken")
_VOCABULARY = _any_of(
    SENTENCEPIECE.pattern,
    TIKTOKEN.pattern,
    r"(tokenizer|tekken|vocab|vocab-src|vocab-tgt|target_vocab|entity_vocab|byte_maps)\.json",
    r"(vocab|merges|dict)\.txt",
    r"bpe\.codes|prophetnet\.tokenizer",
    r"(normalizer|emoji|word_shape|word_pronunciation)\.json",
)
_TOKENIZER_SETTINGS = _any_of(
    r"(tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json",
    rf"(chat_template|{TEMPLATES}/[^/]+)\.jinja",
)
_OF_THE_MODEL = _any_of(
    r"(generation|preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json",
    r"hf_quant_config\.json",  # where ModelOpt describes its quantisation
    # sentence-transformers
    r"(modules|config_sentence_transformers)\.json",
    r"sentence_(bert|roberta|distilbert|camembert|albert|xlm-roberta|xlnet)_config\.json",
    # The n-gram decoder of Wav2Vec2, and Bark's voices.
    r"alphabet\.json|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))",
    r"speaker_embeddings_path\.json|speaker_embeddings/[\w/-]+_prompt\.npy",
)
_IN_A_MODULE = _any_of(
    r"(\w+_)?config\.json",
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?",
)
_SUBJECT = "model|code|weights|agreement|third[-_]party|apache|mit|llama|gemma|qwen|deepseek"
_LICENCE = _any_of(
    rf"(({_SUBJECT})[-_])?(licen[cs]es?|notices?|copying|use_policy)([-_.]({_SUBJECT})[-\d.]*)?"
    r"(\.(txt|md|rst|pdf))?"
)


def is_tokenizer_file(name: str) -> bool:
    """Whether a path within a checkpoint is one that tokenizers or chat templates are saved as."""
    folder, _, inner = name.partition("/")
    if folder in _TOKENIZER_FOLDERS:
        name = inner
    return is_vocabulary(name) or bool(_TOKENIZER_SETTINGS.fullmatch(name))


def is_vocabulary(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name))


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_side_file(name: str) -> bool:
    """Whether a path within a checkpoint is a side file by its name alone."""
    return is_tokenizer_file(name) or is_licence(name) or bool(_OF_THE_MODEL.fullmatch(name))


def is_module_file(name: str) -> bool:
    """Whether a module of sentence-transformers saves this name in its folder."""
    return is_side_file(name) or bool(_IN_A_MODULE.fullmatch(name))
