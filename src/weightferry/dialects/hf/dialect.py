"""Reads a Hugging Face state dict into a model, and writes a model under a family's names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import ClassVar

from weightferry import side_files
from weightferry.containers.documents import Document
from weightferry.dialects.hf import config, spelling
from weightferry.dialects.hf.family import VALUE_HEAD, Family
from weightferry.dialects.interface import RELEASED_NORM_EPS, Dialect, ReadOptions
from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Rule, read_weights
from weightferry.mapping.wrappers import without_wrappers
from weightferry.model import Architecture, Model, Weight
from weightferry.model.adapter import Adapter
from weightferry.model.blocks.latent_attention import LATENT_NORM_EPS
from weightferry.model.blocks.towers import NO_TOWERS, OpaqueTower
from weightferry.model.edits import with_architecture
from weightferry.model.params import EMBEDDING, HEAD
from weightferry.side_files.known import GENERATION
from weightferry.side_files.tokenizer_config import for_model, portable
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.tensors import Tensor

_LM_HEAD, _VALUE = "lm_head.weight", "v_head.summary."
_BESIDE_THE_MODEL = (_LM_HEAD, "score.", _VALUE)  # these have no prefix, even under a head
_NO_COPIES = spelling.PRIVATE + "no_prediction_copies"


@dataclass(frozen=True)
class HuggingFace(Dialect):
    """`family` is the one that `--model` asks for. Without it, the model's features choose."""

    name: ClassVar = "hf"
    adapters_record_base: ClassVar = False
    fixes_latent_norms: ClassVar = True

    family: str | None = None

    def why_unknown(self, state: StateDict, options: ReadOptions, findings: Findings) -> str | None:
        stored, where = state.configs[config.NAME]
        return config.why_unknown(stored, where, findings, options.corrections)

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        stored, where = state.configs[config.NAME]
        family, stated, document = config.read_source(
            spelling.flat(stored), where, findings, options.corrections
        )
        names, is_bare = _names(state, family, findings)
        document = document | family.seen_in_names(names)
        names = {family.from_stored(name, stated): stored for name, stored in names.items()}
        tensors = family.joined({name: state.tensors[stored] for name, stored in names.items()})
        if _has_value_head(tensors, names, findings):
            document = document | {VALUE_HEAD: True}
        as_stored = document | ({"architectures": [family.bare_class]} if is_bare else {})
        architecture = config.read(as_stored, where, corrections=options.corrections)[1]
        architecture, document = _with_stored_predictions(architecture, document, tensors, findings)
        architecture = _with_stored_tower(architecture, family, tensors, findings)
        inventory = Inventory(state.where, tensors, findings, names)
        weights = _read_weights(inventory, family, architecture, tensors)
        weights |= _take_tower(inventory, family, list(tensors), findings)
        inventory.close(state.unlisted)
        return Model(architecture, weights, state.files, family.model_type, document)

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        stored, where = state.configs[config.NAME]
        family, architecture, document = config.read_source(
            spelling.flat(stored), where, findings, options.corrections
        )
        return Model(architecture, {}, state.files, family.model_type, document)

    def read_adapter(
        self, state: StateDict, base: Model | None, options: ReadOptions, findings: Findings
    ) -> Adapter:
        from weightferry.dialects.hf import adapter

        return adapter.read(state, base, findings)

    def read_back(self, model: Model) -> Architecture:
        return config.choose_family(model, self.family)[1]

    def raise_objections(self, model: Model, findings: Findings) -> None:
        a = model.architecture
        # A model that began as such a config returns to it.
        if a.latent_attention and a.norm_eps > RELEASED_NORM_EPS and not model.has_hf_config:
            findings.object_to(
                "norm_eps",
                f"The model's latent norms have the epsilon {a.norm_eps:g}. transformers ignores "
                f"the config there and uses {LATENT_NORM_EPS:g}, so it would compute other logits.",
            )
        if not model.has_hf_config and _has_qwen2_moe_windows(model, self.family):
            findings.object_to(
                "sliding_window",
                "Only some layers have a sliding window. transformers 5 computes that for a "
                "qwen2_moe model, but 4.53 would give other logits.",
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

    def without_head(self, model: Model, findings: Findings) -> Model:
        a = model.architecture
        if HEAD in model.weights or a.num_labels:
            findings.leave_behind("the output head")
        backbone = a.replace(num_labels=0, value_head=False)
        family, held = config.choose_family(replace(model, architecture=backbone), self.family)
        tied = held.tie_word_embeddings
        bare = backbone.replace(
            tie_word_embeddings=tied,
            has_head=tied,
            logit_scale=held.logit_scale,
            final_logit_softcapping=held.final_logit_softcapping,
        )
        kept = replace(model, architecture=bare.replace(logit_scale=a.logit_scale))
        weights = with_architecture(model, kept.architecture, Findings()).weights
        document = model.hf_config | {"architectures": [family.bare_class]}
        return replace(model, architecture=bare, weights=weights, hf_config=document)

    def write(self, model: Model, findings: Findings) -> StateDict:
        a, family = model.architecture, config.choose_family(model, self.family)[0]
        document = config.write(model, family)
        tower = {w.part: t for w, t in model.weights.items() if w.role == OpaqueTower.role}
        weights = {w: t for w, t in model.weights.items() if w.role != OpaqueTower.role}
        tensors = family.write_tensors(family.rules_for(a), weights, model) | tower
        if not model.hf_config.get(_NO_COPIES, not family.releases_have_copies):
            tensors |= dict(_copies(family, a, weights))
        if document["architectures"] == [family.bare_class]:
            tensors = {name.removeprefix(family.prefix): tensor for name, tensor in tensors.items()}
        _note_yarn_length(model, findings)

        files, own = model.files, model.hf_config
        # A model that began as a Hugging Face folder gets its own files back, byte for byte.
        if own.get(spelling.NEW_TOKENIZER) or own.get("model_type") != document["model_type"]:
            files = for_model(portable(files, findings, own), document["model_type"], findings)
        files = side_files.without_unused_code(files, document, findings)
        return StateDict(configs={config.NAME: ConfigFile(document)}, tensors=tensors, files=files)

    def note_what_is_missing(self, model: Model, *, is_export: bool, findings: Findings) -> None:
        if not side_files.of_tokenizer(model.files):
            findings.warn(
                "The output has no tokenizer, so it cannot be served yet. To add one, pass "
                "--base with the model that the run started from, or --tokenizer."
            )
        has_processor = any("processor_config" in name for name in model.files)
        if is_export and model.architecture.has_tower and not has_processor:
            findings.warn(
                "The output has no processor files, so it cannot take images. To copy them from "
                "the original model, name it with --base."
            )
        if is_export and model.architecture.has_head and GENERATION not in model.files:
            findings.warn(
                f"The source has no {GENERATION}, so the output's stop tokens may be incomplete "
                "(a chat model often has several). To copy the file from the original model, "
                "name it with --base."
            )


def _has_qwen2_moe_windows(model: Model, asked: str | None) -> bool:
    a = model.architecture
    acts = a.sliding_window and a.sliding_window < a.max_position_embeddings
    if not (acts and a.num_experts and 0 < len(a.full_attention_layers) < a.num_hidden_layers):
        return False
    return config.choose_family(model, asked)[0].model_type == "qwen2_moe"


def _note_yarn_length(model: Model, findings: Findings) -> None:
    ours, length = model.architecture.max_position_embeddings, config.length_for_yarn(model)
    if length and length > ours:
        findings.note(
            f"max_position_embeddings is written as {length:,}, not {ours:,}. That is the length "
            "that its YaRN scaling is for, and transformers 4.53 derives YaRN's factor from it.",
            about="max_position_embeddings",
        )


def _names(state: StateDict, family: Family, findings: Findings) -> tuple[dict[str, str], bool]:
    """The stored names by those in the family's rules, and whether the model is stored bare."""
    names = without_wrappers(state.tensors, state.where)
    if buffers := [n for glob in family.buffers for n in names if fnmatchcase(n, glob)]:
        findings.skip(f"buffers that the model computes for itself, such as {some(buffers[:1])}")
        findings.left_out.update(names.pop(name) for name in buffers)
    if any(name.startswith((family.prefix, "model.")) for name in names):
        return names, False
    prefixed = {
        name if name.startswith(_BESIDE_THE_MODEL) else family.prefix + name: stored
        for name, stored in names.items()
    }
    return prefixed, _LM_HEAD not in names and "score.weight" not in names


def _has_value_head(tensors: dict[str, Tensor], names: dict[str, str], findings: Findings) -> bool:
    """TRL adds this head to a model, and its config does not say so."""
    parts = _VALUE + "weight", _VALUE + "bias"
    return all(part in tensors and not findings.drops(names[part]) for part in parts)


def _read_weights(
    inventory: Inventory, family: Family, architecture: Architecture, stored: dict[str, Tensor]
) -> dict[Weight, Tensor]:
    heads = [rule.name for rule in family.rules if rule.roles == (HEAD.role,)]
    rules = [*family.layout_rules(architecture, stored), *family.rules]
    if architecture.tie_word_embeddings:
        # safetensors keeps one of two tied names, not always the first.
        rules += (Rule(name, EMBEDDING.role) for name in heads)
    weights = read_weights(rules, inventory, architecture)
    for name in heads if architecture.tie_word_embeddings else ():
        inventory.take_tied_head(name.replace("*", "weight"), weights[EMBEDDING])
    for name, original in _copies(family, architecture, weights):
        inventory.take_copy(name, original, "prediction layers share the embedding and the head")
    return weights


def _take_tower(
    inventory: Inventory, family: Family, names: list[str], findings: Findings
) -> dict[Weight, Tensor]:
    """In memory, transformers has a tower under `model.`. Some releases store it without."""
    return {
        Weight(OpaqueTower.role, family.released_name(short)): inventory.take(name)
        for name in names
        if (short := name.removeprefix("model.")).startswith(family.tower)
        and not findings.drops(inventory.stored_name(name))
    }


def _copies(
    family: Family, architecture: Architecture, weights: dict[Weight, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for layer in architecture.prediction_layers:
        for name, role in family.prediction_copies.items():
            yield name.format(layer=layer), weights.get(Weight(role), weights[EMBEDDING])


def _with_stored_tower(
    a: Architecture, family: Family, tensors: dict[str, Tensor], findings: Findings
) -> Architecture:
    """Some trainers save the language model alone, beside the config of the whole."""
    prefixes = ("visual.",) if a.deepstack_vision else family.tower
    if not prefixes or any(name.removeprefix("model.").startswith(prefixes) for name in tensors):
        return a
    findings.warn(
        "The config declares a vision tower, but the checkpoint has no tensor of one. It is read "
        "as a language model alone."
    )
    return a.replace(**NO_TOWERS)


def _with_stored_predictions(
    a: Architecture, document: Document, tensors: dict[str, Tensor], findings: Findings
) -> tuple[Architecture, Document]:
    if not a.num_nextn_predict_layers:
        return a, document
    stored = [name for name in tensors if f".layers.{a.num_hidden_layers}." in name]
    if not stored:
        findings.warn(
            "The config declares multi-token prediction layers, but the checkpoint has none, as "
            "when transformers saved it. The output has none either."
        )
        return a.replace(num_nextn_predict_layers=0), document
    has_copies = any("embed_tokens" in name for name in stored)
    return a, document | {_NO_COPIES: not has_copies}
