"""Reads a NeMo 2 folder: `context/` and `weights/`."""

from functools import partial

from msgspec.structs import replace

from weightferry.containers.documents import Document, read_yaml
from weightferry.errors import DamagedError
from weightferry.formats import side_files
from weightferry.formats.interface import Padding, ReadOptions, Source
from weightferry.formats.megatron import arguments, global_keys, model_config, names, padding
from weightferry.formats.nemo import classes, departures, vision
from weightferry.model import Architecture, Findings, Model
from weightferry.model.stated import Stated
from weightferry.storage import Location
from weightferry.tensors import Tensor

CONTEXT = "context"
WEIGHTS = "weights"
TOKENIZER = "nemo_tokenizer"
PREFIX = "module."


def read(folder: Location, options: ReadOptions, findings: Findings) -> Source:
    weights, file = folder / WEIGHTS, folder / CONTEXT / "model.yaml"
    if (weights / "modelopt_state").exists():
        findings.object_to(
            "modelopt_state", f"{folder} was changed by ModelOpt, perhaps quantised."
        )
    document = read_yaml(file)
    config, stated = _settings(document, file, options, findings)
    cls = _class_of(stated, document)
    assembled = global_keys.read(weights, findings, strip)
    architecture = _architecture(cls, stated, config, assembled.vocabulary_rows(), file)
    departures.report(cls, architecture, stated, weights)

    layout = arguments.layout(Stated(config, file))
    model = Model(
        architecture,
        assembled.weights(architecture, findings, [*names.RULES, *vision.RULES, *cls.rules]),
        _side_files(folder, document, file, findings),
        cls.family,
    )
    return Source(
        model=model,
        format="nemo",
        folder=folder,
        container="NeMo 2",
        parallelism=layout.sizes(experts=architecture.num_experts > 0),
        padding=_padding(cls, architecture, stated, layout.tp),
        doubtful_length=classes.doubtful_length(stated),
    )


def read_config(
    file: Location, options: ReadOptions, findings: Findings, vocab_size: int | None = None
) -> Model:
    config, stated = _settings(document := read_yaml(file), file, options, findings)
    cls, size = _class_of(stated, document), vocab_size or model_config.vocabulary_size(stated)
    return Model(_architecture(cls, stated, config, size, file), {}, family=cls.family)


def _settings(
    document: Document, file: Location, options: ReadOptions, findings: Findings
) -> tuple[Document, Stated]:
    """The whole config, and that of the language model."""
    config = _section(document, "config", file)
    omni = "language_transformer_config" in config
    language = _section(config, "language_transformer_config", file) if omni else config
    return config, Stated(classes.respelt(language), file, findings, options.corrections)


def _architecture(
    cls: classes.NemoClass, stated: Stated, config: Document, rows: int, file: Location
) -> Architecture:
    architecture, findings = cls.read(stated, rows), stated.findings
    if "language_transformer_config" in config:
        parts = (
            _section(config, f"vision_{p}_config", file) for p in ("transformer", "projection")
        )
        tower = vision.read(*(Stated(part, file, findings) for part in parts))
        architecture = replace(architecture, vision=tower)
    return architecture


def _padding(cls: classes.NemoClass, a: Architecture, stated: Stated, tp: int) -> Padding:
    """We pad a plain GPTConfig for every tensor parallel size, and a run keeps those rows."""
    found, heads = model_config.padding(stated, tp), a.num_attention_heads
    if cls.family:
        return found
    multiples = (padding.MULTIPLE * size for size in range(1, heads + 1) if heads % size == 0)
    return found._replace(multiples=(*found.multiples, *multiples))


def strip(key: str) -> str:
    return key.removeprefix(PREFIX).removeprefix(vision.TEXT_PREFIX)


def _section(document: Document, key: str, file: Location) -> Document:
    if not isinstance(section := document.get(key), dict):
        raise DamagedError(file, f"it has no `{key}` section")
    return section


def _class_of(language: Stated, document: Document) -> classes.NemoClass:
    """A class that we do not know may change the function in its code."""
    config, model = document["config"], str(document.get("_target_"))
    cls = classes.named(str(language.raw("_target_")))
    omni = "language_transformer_config" in config
    if cls is None or (omni and not model_config.name_of(config).startswith("Llama4")):
        language.object_to("_target_", config.get("_target_"))
    elif not (model == vision.OMNI_MODEL if omni else cls.runs_as(model)):
        language.object_to("_target_", model)
    cls = cls or classes.CLASSES[-1]
    model_config.object_to_custom_layers(language, *filter(None, [cls.layer_spec]))
    return cls


def _side_files(
    folder: Location, document: Document, file: Location, findings: Findings
) -> dict[str, Tensor]:
    context, tokenizer = folder / CONTEXT, document.get("tokenizer")
    collect = partial(side_files.collect, findings=findings, checkpoint=folder)
    tokenizer = tokenizer if isinstance(tokenizer, dict) else {}
    files = collect(context / "artifacts") | collect(context / TOKENIZER)
    # A tokenizer that was given by its hub name or an absolute path was not saved.
    if isinstance(path := tokenizer.get("model_path"), str) and path in context.names():
        files |= side_files.take(context.inside(path, file), "tokenizer.model", folder, findings)
    elif (
        isinstance(path := tokenizer.get("pretrained_model_name"), str) and path in context.names()
    ):
        files |= collect(context.inside(path, file))
    return files
