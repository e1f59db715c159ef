"""`model.yaml`: which of NeMo's classes it names, and the architecture that they build."""

from weightferry.containers.documents import Document
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import blocks
from weightferry.dialects.megatron.settings import model_config
from weightferry.dialects.nemo import classes, vision
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.state_dict import ConfigFile

MODEL_YAML = "model.yaml"
RULES = [*blocks.RULES, *vision.RULES]

_LANGUAGE = "language_transformer_config"  # a multimodal config has the language model's here


def read(
    file: ConfigFile, options: ReadOptions, findings: Findings, vocab_size: int | None = None
) -> tuple[classes.NemoClass, TypedConfig, Architecture]:
    """The class, the language model's config, and the architecture."""
    document, where = file
    config = _section(document, "config", where)
    language = _section(config, _LANGUAGE, where) if _LANGUAGE in config else config
    cfg = TypedConfig(classes.respelt(language), where, findings, options.corrections)
    cls = _class_of(cfg, document)
    architecture = cls.read(cfg, vocab_size or model_config.vocabulary_size(cfg))
    if _LANGUAGE in config:
        parts = (
            TypedConfig(_section(config, f"vision_{part}_config", where), where, findings)
            for part in ("transformer", "projection")
        )
        architecture = architecture.replace(vision=vision.read(*parts))
    return cls, cfg, architecture


def _section(document: Document, key: str, file: object) -> Document:
    if not isinstance(section := document.get(key), dict):
        raise DamagedError(file, f"it has no `{key}` section")
    return section


def _class_of(language: TypedConfig, document: Document) -> classes.NemoClass:
    """A class that we do not know may change the function in its code."""
    config, model = document["config"], str(document.get("_target_"))
    cls = classes.named(str(language.raw("_target_")))
    omni = _LANGUAGE in config
    if cls is None or (omni and not model_config.name_of(config).startswith("Llama4")):
        language.object_to("_target_", config.get("_target_"))
    elif not (model == vision.OMNI_MODEL if omni else cls.runs_as(model)):
        language.object_to("_target_", model)
    cls = cls or classes.CLASSES[-1]
    model_config.object_to_custom_layers(language, *filter(None, [cls.layer_spec]))
    return cls
