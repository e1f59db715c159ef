"""`config.json`: which family reads it, and which family and keys a model is written with."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from weightferry.codecs import without_config
from weightferry.containers.documents import Document
from weightferry.dialects.common import tower_settings
from weightferry.dialects.hf import spelling, unread, value_types
from weightferry.dialects.hf.families import EXPORTED, by_model_type
from weightferry.dialects.hf.family import SEQUENCE, TOKEN, Family
from weightferry.errors import DamagedError, RefusedError, UsageError, show, some, suggestion
from weightferry.findings import Findings
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.compare import real_differences
from weightferry.model.edits import closest, nearest
from weightferry.model.rope import YarnScaling
from weightferry.side_files.tokenizer import SPECIAL_IDS

NAME = "config.json"
_TIE, _END = "tie_word_embeddings", "eos_token_id"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DERIVED_IF_NULL = ("head_dim", "n_inner")  # transformers 5 rejects null for other sizes


def why_unknown(
    stored: Document, where: object, findings: Findings, corrections: Corrections
) -> str | None:
    """Why no family describes the model of this config, or None if one does."""
    cfg = TypedConfig(stored, where, findings, corrections)
    if (model_type := cfg.get("model_type", str)) is None:
        # timm and diffusers name their models by other keys. Any other config is damaged.
        name = stored.get("architecture") or stored.get("_class_name")
        return f"weightferry has no family for the model {show(name)}." if name else None
    if (family := by_model_type().get(model_type.lower())) is None:
        return f"weightferry has no family for the model_type {show(model_type)}."
    text = stored.get("text_config")
    inner = text.get("model_type", family.text_type) if isinstance(text, dict) else None
    if family.tower and inner and inner != family.around(inner).text_type:
        return f"weightferry has no family for a {model_type} with the text model {show(inner)}."
    if cfg.raw("architectures") == [family.class_stem + "ForQuestionAnswering"]:
        return f"weightferry has no family for a {model_type} with a head for question answering."
    other = re.search(
        rf"{family.class_stem}(Model|For\w+Classification)", str(cfg.raw("architectures"))
    )
    if family.text_type and other:
        return f"weightferry has no family for a {model_type} of the class {other[0]}."
    if "auto_map" not in findings.accept and (own_code := unread.own_code(cfg, family)):
        return f"{own_code} To convert it as that class anyway, pass --accept auto_map."
    return None


def need_not_store(config: Document, name: str) -> bool:
    """Whether transformers makes this tensor by itself: a buffer, or a tied head."""
    family = by_model_type().get(str(config.get("model_type")).lower())
    if name == "lm_head.weight":
        return {**(family.defaults if family else {}), **spelling.flat(config)}.get(_TIE) is True
    return any(fnmatchcase(name, glob) for glob in (family or Family).buffers)


def loading_call(config: Document, folder: str) -> str:
    """The call that loads a folder with this config in transformers."""
    classes, auto_map = config.get("architectures"), config.get("auto_map")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    family, loader, options = by_model_type().get(str(config.get("model_type"))), "AutoModel", ""
    auto_classes = [key for key in auto_map if "Model" in key] if isinstance(auto_map, dict) else []
    if auto_classes and (
        family is None
        or not family.in_transformers
        or unread.own_code(TypedConfig(config, NAME), family)
    ):
        loader, options = max(auto_classes, key=len), ", trust_remote_code=True"
    elif family is None or family.text_type:
        loader = name or loader
    elif name != family.bare_class:
        endings = SEQUENCE, TOKEN, "ForQuestionAnswering"
        loader += next((end for end in endings if name.endswith(end)), "ForCausalLM")
    # The name comes from the checkpoint, and the user will paste this line.
    loader = loader if loader.isidentifier() else "AutoModel"
    return f"transformers.{loader}.from_pretrained({folder!r}{options})"


def read(
    config: Document,
    where: object,
    findings: Findings | None = None,
    corrections: Corrections | None = None,
) -> tuple[Family, Architecture]:
    cfg = TypedConfig(config, where, findings, corrections)
    if (model_type := cfg.get("model_type", str)) is None:
        way_out = cfg.way_out("Name one, as in --set model_type=llama.")
        raise DamagedError(where, "it has no model_type", way_out)
    if (family := by_model_type().get(model_type.lower())) is None:
        raise RefusedError(
            f"{where}: model_type {show(model_type)} is not supported. "
            f"The families are {', '.join(by_model_type())}."
        )
    family = family.around(config.get(spelling.TEXT_TYPE))
    cfg = TypedConfig({**family.defaults, **config}, where, findings, corrections)
    return family, family.table.architecture(cfg)


def read_source(
    config: Document, where: object, findings: Findings, corrections: Corrections
) -> tuple[Family, Architecture, Document]:
    """As `read`, and with objections to what the family's class would not heed."""
    family, architecture = read(config, where, findings, corrections)
    known = corrections.known | family.table.write(architecture).keys()
    cfg = TypedConfig(config, where, findings, corrections)
    if own_code := unread.own_code(cfg, family):
        findings.object_to("auto_map", own_code)
    objections = len(findings.objected_to)
    document = unread.without_keys_of_other_class(config, cfg, family, known)
    if len(findings.objected_to) == objections:  # else the keys have shown the difference
        _object_to_replaced_family(config, family, architecture, findings)
    return family, architecture, document


def _object_to_replaced_family(
    config: Document, family: Family, architecture: Architecture, findings: Findings
) -> None:
    """With `--set model_type`. The class that was saved may differ in its code alone, as Gemma."""
    saved = by_model_type().get(str(config.get("model_type")).lower())
    if saved is None or saved.model_type == family.model_type:
        return
    if f"'{family.class_stem}For" in str(config.get("architectures")):  # only the type was wrong
        return
    with suppress(DamagedError, RefusedError):
        if changed := real_differences(read(config, NAME)[1], architecture):
            findings.object_to(
                "model_type",
                f"The config was saved for {saved.model_type}. As {family.model_type} it would be "
                f"another model, with another {some(list(changed))}.",
            )


def original_of(model: Model) -> Architecture | None:
    """What the model's own Hugging Face config describes, if it has a whole one."""
    with suppress(DamagedError, RefusedError):
        return read(model.hf_config, NAME)[1]
    return None


def choose_family(model: Model, asked: str | None) -> tuple[Family, Architecture]:
    """The family that loses least, and the architecture as that family holds it."""
    families, ours = by_model_type(), model.architecture
    if asked is not None:
        asked = asked.lower().replace("-", "_")
        if asked not in families:
            raise UsageError(
                f"There is no family {asked!r}.{suggestion(asked, families)} "
                f"--model takes {', '.join(families)}."
            )
        families = {asked: families[asked]}
    else:
        names = (*EXPORTED, model.family, *_text_types(model.family))
        families = {name: families[name] for name in names if name in families}

    held, admitting = {}, {}
    for name, family in families.items():
        with suppress(DamagedError):  # what it wrote is no valid architecture
            if variant := next((f for f in (*family.variants, family) if f.admits(ours)), None):
                held[name], admitting[name] = nearest(ours, partial(_held_by, variant)), variant
    if not held and asked:
        raise RefusedError(f"This model does not fit the family {asked}. Leave --model out.")
    if not held:
        raise RefusedError("No Hugging Face family can hold this model, so choose another target.")

    best = closest(ours, held, model.family)
    return admitting[best], held[best]


def _text_types(model_type: str | None) -> list[str | None]:
    """The families that a multimodal model's language model may have by itself."""
    family = by_model_type().get(model_type or "")
    return [each.text_type for each in (family, *family.variants)] if family else []


def _held_by(family: Family, architecture: Architecture) -> Architecture:
    return read(family.table.write(architecture), NAME)[1]


def length_for_yarn(model: Model) -> int | None:
    """transformers 4.53 computes the model's YaRN only if the config declares this length.

    None if there is no YaRN, or if the model's own config had this scaling and length already.
    """
    a = model.architecture
    if not isinstance(yarn := a.rope_scaling, YarnScaling):
        return None
    original = original_of(model)
    if (
        original
        and original.max_position_embeddings == a.max_position_embeddings
        and "rope_scaling" not in real_differences(original, a)
    ):
        return None
    return round(yarn.factor * yarn.original_max_position_embeddings)


def write(model: Model, family: Family) -> Document:
    """The source's own config wherever it still holds, in a form that transformers 4 and 5 read."""
    length = max(model.architecture.max_position_embeddings, length_for_yarn(model) or 0)
    architecture = model.architecture.replace(max_position_embeddings=length)
    written = family.table.write(architecture)
    config = _own_config_where_it_holds(model, family, architecture, written)
    config = _with_own_scaling(config, model.hf_config, architecture)
    config = _readable_by_both_generations(config, written)

    ends = model.hf_config.get(_END)
    if _END in written and isinstance(ends, list) and ends[:1] == [written[_END]]:
        config[_END] = ends  # the model computes with the first, and stops at any
    labels = model.hf_config.get("id2label")
    if isinstance(labels, dict) and len(labels) == architecture.num_labels:
        config["id2label"] = labels
    bare = model.hf_config.get("architectures") == [family.bare_class]
    config["architectures"] = (
        [family.bare_class] if bare and not architecture.num_labels else written["architectures"]
    )
    config["torch_dtype"] = config.get("torch_dtype") or config.get("dtype") or str(model.dtype)
    config |= {key: written[key] for key in family.respelt_keys if config.get(key)}
    config |= {key: config.get(key) or written[key] for key in family.serving_keys}
    if family.text_type and (architecture.tie_word_embeddings or _TIE in config):
        config[_TIE] = architecture.tie_word_embeddings  # the source may have said so only outside
    if family.tower and not architecture.has_tower:
        config.pop(tower_settings.VISION, None)
    if family.text_type and family.nests_text:
        return value_types.typed(spelling.nested(config, family.text_type))
    return value_types.typed(spelling.without_private_keys(config))


def _own_config_where_it_holds(
    model: Model, family: Family, architecture: Architecture, written: Document
) -> Document:
    """The model's own config, with as few keys from `written` as make it state `architecture`."""
    config = spelling.older(value_types.where_possible(without_config(model.hf_config)))
    if not config.get("auto_map"):  # transformers cannot load a null one
        config.pop("auto_map", None)
    known = architecture_keys(config)
    unknown = {key: value for key, value in config.items() if key not in known}
    if config.get("model_type") != family.model_type:
        # A key that the source's class ignored could be one that this class heeds.
        unknown = {key: v for key, v in unknown.items() if not unread.may_change_function(key)}
        unknown.pop("auto_map", None)
        if family.text_type:
            unknown |= {key: config[key] for key in tower_settings.KEYS if key in config}
        else:
            unknown = {key: v for key, v in unknown.items() if key not in tower_settings.KEYS}
        # Without these nulls, transformers would assume Llama's ids 1 and 2.
        return dict.fromkeys(SPECIAL_IDS) | unknown | written
    if _describes(config, architecture):
        return config
    updated = config | {key: value for key, value in written.items() if key in config}
    return updated if _describes(updated, architecture) else unknown | written


def _with_own_scaling(config: Document, own: Document, architecture: Architecture) -> Document:
    """The code that a release ships may know `rope_scaling` only in the release's spelling."""
    stated, written = own.get("rope_scaling"), config.get("rope_scaling")
    if not (config.get("auto_map") and isinstance(stated, dict) and written) or stated == written:
        return config
    if _describes(kept := config | {"rope_scaling": stated}, architecture):
        return kept
    named = {"type": written["rope_type"]} if "type" in stated and "rope_type" in written else {}
    return config | {"rope_scaling": written | named}


def _readable_by_both_generations(config: Document, written: Document) -> Document:
    """`config` with the values of `written` where transformers 4 or 5 would not take its own."""
    unlike = {k: v for k, v in written.items() if k in config and not _is_like(config[k], v)}
    config = config | unlike
    nulls = {key for key, value in config.items() if value is None} - {*_DERIVED_IF_NULL}
    config |= {key: value for key, value in written.items() if key in nulls and type(value) is int}
    # transformers 5 saves the number of experts under a name that 4 knows for some families only.
    config.pop("num_local_experts", None)
    return config | {key: written[key] for key in _EXPERT_COUNTS if key in written}


def _is_like(stated: Any, written: Any) -> bool:
    """We read "1e-6" and "SILU", but transformers 5 checks the type and spelling of each value."""
    if isinstance(stated, dict) and isinstance(written, dict):
        return all(_is_like(stated[key], written[key]) for key in stated.keys() & written.keys())
    if stated is None or written is None:  # null is how a config asks for a derived size
        return not isinstance(written, str | bool | float)
    if isinstance(stated, str):
        return isinstance(written, str) and stated.islower()
    return type(stated) is type(written) or (type(stated), type(written)) == (int, float)


def _describes(config: Document, architecture: Architecture) -> bool:
    findings = Findings()
    try:
        return read(config, NAME, findings)[1] == architecture and not findings.refusals
    except (DamagedError, RefusedError):
        return False


def architecture_keys(config: dict[str, Any]) -> set[str]:
    """The keys that state the architecture, in the family that this config names."""
    corrections = Corrections()
    with suppress(DamagedError, RefusedError):
        family, architecture = read(config, NAME, corrections=corrections)
        return corrections.known | family.table.write(architecture).keys()
    return corrections.known
