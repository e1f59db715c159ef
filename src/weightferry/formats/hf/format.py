"""Reads and writes a Hugging Face folder."""

import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec.structs import replace

from weightferry.containers.documents import Document, json_bytes
from weightferry.errors import DamagedError, some
from weightferry.formats import side_files, sidecar
from weightferry.formats.hf import (
    adapter_config,
    config,
    fp8_writer,
    quantisation,
    shards,
    spelling,
)
from weightferry.formats.hf.family import Family
from weightferry.formats.interface import Format, Output, ReadOptions, Source, WriteOptions
from weightferry.model import Architecture, Findings, Model, Weight
from weightferry.model.architecture import LATENT_NORM_EPS
from weightferry.model.inventory import Inventory
from weightferry.model.rules import Rule, read_weights, write_weights
from weightferry.model.stated import Stated
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Tensor

_HEAD = "lm_head.weight"
_NO_COPIES = spelling.PRIVATE + "no_prediction_copies"


class HuggingFace(Format):
    read_options = frozenset({"config"})
    write_options = frozenset({"model", "max_shard_size"})
    config_name = config.NAME

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        folder = location if location.is_dir() else location.parent
        where = options.config or folder / config.NAME
        if not where.is_file():
            raise DamagedError(folder, "it has no config.json", "Put the model's config there.")
        document = config.load(where)
        scheme = quantisation.scheme_of(Stated(document, where, findings, options.corrections))
        family, architecture, document = config.read_source(
            quantisation.without_config(document), where, findings, options.corrections
        )
        if location.is_file() and location.name != config.NAME:
            entry = location
        else:
            entry = shards.find(folder, document.get(shards.ENTRY_KEY), where)
            if not options.merges_adapter:
                _object_to_adapter(folder, findings)
        stored, shard_names = shards.read(entry, findings)
        tensors, stored_names = _tidy(stored, family, findings)
        if stored_names and _HEAD not in tensors:
            bare = document | {"architectures": [family.bare_class]}
            architecture = config.read(bare, where, corrections=options.corrections)[1]
        architecture, document = _check_prediction_layers(architecture, document, tensors, findings)
        plain = quantisation.decode(scheme, tensors, folder, findings) if scheme else tensors
        inventory = Inventory(folder, plain, findings, stored_names)
        weights = _read_weights(inventory, family, architecture)
        fp8 = scheme and quantisation.release(scheme, tensors, inventory, weights, findings)

        files = side_files.collect(folder, findings, config=document)
        used = {config.NAME, sidecar.NAME, entry.name, *shard_names}
        used |= {name.partition("/")[0] for name in files}
        if others := [n for n in folder.names() if n not in used and not n.startswith(".")]:
            findings.leave_behind(f"other files: {some(others)}")
        return Source(
            model=Model(architecture, weights, files, family.model_type, document, fp8),
            format="hf",
            folder=folder,
            container="safetensors" if ".safetensors" in entry.name else "torch.save",
        )

    def read_config(self, file: Location, options: ReadOptions, findings: Findings) -> Model:
        family, architecture, document = config.read_source(
            config.load(file), file, findings, options.corrections
        )
        return Model(architecture, {}, family=family.model_type, hf_config=document)

    def read_back(self, model: Model, options: WriteOptions) -> Architecture:
        return config.choose_family(model, options.model)[1]

    def raise_objections(self, model: Model, findings: Findings) -> None:
        a = model.architecture
        # A model that began as such a config, as some releases of Kimi K2 do, returns to it.
        began_here = "model_type" in model.hf_config
        if a.latent_attention and a.norm_eps != LATENT_NORM_EPS and not began_here:
            findings.object_to(
                "norm_eps",
                f"The model's latent norms have the epsilon {a.norm_eps:g}. The config would say "
                f"so, but transformers gives them {LATENT_NORM_EPS:g}, and so other logits.",
            )
        length = config.length_for_yarn(model)
        if length and length < a.max_position_embeddings:
            findings.object_to(
                "max_position_embeddings",
                f"The model declares {a.max_position_embeddings:,} tokens, but its YaRN scaling is "
                f"for {length:,}. transformers 4.53 derives YaRN's factor from the length, and "
                f"would compute another model. Pass --set max_position_embeddings={length} for a "
                "config that every release reads alike.",
            )

    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        family = config.choose_family(model, options.model)[0]
        document, tensors = as_stored(model, family)
        _note_yarn_length(model, findings)
        files = [
            *shards.lay_out(tensors, options.shard_bytes),
            *side_files.lay_out(model.files),
            OutputFile(config.NAME, json_bytes(document)),
        ]
        auto_class = "AutoModel" if _is_bare(document, family) else "AutoModelForCausalLM"
        if model.architecture.vision:
            auto_class = family.causal_class
        return Output(files, f"transformers.{auto_class}.from_pretrained({destination!r})")


def as_stored(model: Model, family: Family) -> tuple[dict[str, object], dict[str, Tensor]]:
    """The config and the tensors, as a folder of this family has them."""
    document = config.write(model, family)
    if model.fp8 and model.fp8.tensors:
        return fp8_writer.as_released(model, family.model_type, document)
    tensors = write_weights(family.rules, model.weights, model.architecture)
    if not model.hf_config.get(_NO_COPIES):
        tensors |= dict(_copies(family, model.architecture, model.weights))
    if _is_bare(document, family):
        tensors = {name.removeprefix(family.prefix): tensor for name, tensor in tensors.items()}
    return fp8_writer.quantised(model, document, tensors) if model.fp8 else (document, tensors)


def _note_yarn_length(model: Model, findings: Findings) -> None:
    ours, length = model.architecture.max_position_embeddings, config.length_for_yarn(model)
    if length and length > ours:
        findings.note(
            f"max_position_embeddings is written as {length:,}, not {ours:,}. That is the length "
            "that its YaRN scaling is for, and transformers 4.53 derives YaRN's factor from it.",
            about="max_position_embeddings",
        )


def _object_to_adapter(folder: Location, findings: Findings) -> None:
    if adapter_config.NAME in folder.names():
        findings.object_to(
            "adapter_config",
            f"{folder} holds an adapter beside the model. transformers applies it if peft is "
            "installed, and the output would lack it. If the weights do not contain it yet, "
            f"merge it with --lora {shlex.quote(str(folder))}.",
        )


def _is_bare(document: dict[str, object], family: Family) -> bool:
    return document["architectures"] == [family.bare_class]


def _tidy(
    stored: dict[str, Tensor], family: Family, findings: Findings
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Leave buffers out, and give a bare model's tensors the names that they have under a head."""
    buffers = [n for glob in family.buffers for n in stored if fnmatchcase(n, glob)]
    if buffers:
        findings.leave_behind(f"buffers that are not weights: {some(buffers, 1)}")
    for name in buffers:
        del stored[name]
    if any(name.startswith(family.prefix) for name in stored):
        return stored, {}
    full = {name if name == _HEAD else family.prefix + name: name for name in stored}
    return {name: stored[short] for name, short in full.items()}, full


def _read_weights(
    inventory: Inventory, family: Family, architecture: Architecture
) -> dict[Weight, Tensor]:
    head = next(rule for rule in family.rules if rule.roles == ("head",))
    rules = list(family.rules)
    if architecture.tie_word_embeddings:
        # safetensors keeps one of two tied names, not always the first.
        rules.append(Rule(head.name, "embedding"))
    weights = read_weights(rules, inventory, architecture)
    if architecture.tie_word_embeddings:
        inventory.take_tied_head(head.name.replace("*", "weight"), weights[Weight("embedding")])
    for name, original in _copies(family, architecture, weights):
        inventory.take_copy(name, original, "prediction layers share the embedding and the head")
    inventory.close()
    return weights


def _copies(
    family: Family, architecture: Architecture, weights: dict[Weight, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for layer in architecture.prediction_layers:
        for name, role in family.prediction_copies.items():
            yield name.format(layer=layer), weights.get(Weight(role), weights[Weight("embedding")])


def _check_prediction_layers(
    a: Architecture, document: Document, tensors: dict[str, Tensor], findings: Findings
) -> tuple[Architecture, Document]:
    if not a.num_nextn_predict_layers:
        return a, document
    stored = [name for name in tensors if f".layers.{a.num_hidden_layers}." in name]
    if not stored:
        findings.note(
            "The config declares multi-token prediction layers, but the checkpoint has none, as "
            "when transformers saved it. The output has none either."
        )
        return replace(a, num_nextn_predict_layers=0), document
    has_copies = any("embed_tokens" in name for name in stored)
    return a, document if has_copies else document | {_NO_COPIES: True}


HUGGING_FACE = HuggingFace()
