"""`adapter_config.json`: the rank and alpha of each module, and the kinds of adapter we refuse."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import isfinite
from typing import Generic, TypeVar

from weightferry.containers.documents import Document
from weightferry.errors import DamagedError, RefusedError, show
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.adapter import Update

NAME = "adapter_config.json"
MOST_EXPRESSIONS = 256
RANK, ALPHA = 8, 8.0  # what peft assumes where a config has none

T = TypeVar("T")

_VARIANTS = ("lora_bias", "layer_replication", "alora_invocation_tokens", "trainable_token_indices")
# Every other `use_*` and `*_config` changes the function too, also those of later releases.
_ONLY_IN_TRAINING = ("loftq", "eva", "corda", "astra", "lora_ga", "velora", "runtime", "megatron")
_HARMLESS = {"use_rslora", *(f"{name}_config" for name in _ONLY_IN_TRAINING)}
_KEEPS_THE_BASE = ("gaussian", "eva", "orthogonal", "nora", "mica", "true", "false")
_PLAIN_NAME = re.compile(r"\^?[\w.]+")


class _Pattern(Generic[T]):
    """peft's lookup: the first key, a regular expression, that matches the end of a name."""

    def __init__(self, cfg: TypedConfig, key: str, values: Mapping[str, T], default: T) -> None:
        self._values, self._default = list(values.values()), default
        # There can be a plain name for each of many thousand modules, so those are not scanned.
        self._names = {text: i for i, text in enumerate(values) if _PLAIN_NAME.fullmatch(text)}
        others = {text: i for i, text in enumerate(values) if text not in self._names}
        try:
            if len(others) > MOST_EXPRESSIONS or any(map(_may_run_long, others)):
                raise re.error(
                    f"the limit is {MOST_EXPRESSIONS} expressions, each with at most 3 repeats, "
                    "6 options and no repeated group"
                )
            self._expressions = {re.compile(rf"(.*\.)?({text})$"): i for text, i in others.items()}
        except (re.error, OverflowError, RecursionError) as error:
            raise DamagedError(
                cfg.where, f"{key} cannot be used ({error})", "List the modules by name."
            ) from None

    def __getitem__(self, module: str) -> T:
        parts = module.split(".")
        ends = (f"^{module}", *(".".join(parts[i:]) for i in range(len(parts))))
        found = [self._names[end] for end in ends if end in self._names]
        found += [i for expression, i in self._expressions.items() if expression.match(module)]
        return self._values[min(found)] if found else self._default


def _may_run_long(expression: str) -> bool:
    repeats, options = len(re.findall("[*+{]", expression)), expression.count("?")
    return repeats > 3 or options > 6 or bool(re.search(r"\)[*+{]", expression))


class AdapterConfig:
    def __init__(self, document: Document, where: object, findings: Findings) -> None:
        cfg = TypedConfig(document, where, findings)
        _refuse_variants(document, cfg)
        self.where = where
        self.stabilised = cfg.get("use_rslora", bool, False)
        self.keeps_tie = cfg.get("ensure_weight_tying", bool, False)
        self.base_name = cfg.get("base_model_name_or_path", str)
        self.parameters: list[str] = cfg.get("target_parameters", list[str], [])
        self.version = tuple(map(int, re.findall(r"\d{1,9}", cfg.get("peft_version", str, ""))))
        self._copied = tuple(cfg.get("modules_to_save", list[str], []))
        ranks = cfg.get("rank_pattern", dict[str, int], {})
        alphas = cfg.get("alpha_pattern", dict[str, float], {})
        alpha = cfg.get("lora_alpha", float, ALPHA)
        if not all(map(isfinite, (alpha, *alphas.values()))):
            raise DamagedError(where, "an alpha is not a finite number")
        self.ranks = _Pattern(cfg, "rank_pattern", ranks, cfg.get("r", int, RANK))
        self.alphas = _Pattern(cfg, "alpha_pattern", alphas, alpha)

    def has_own_copy(self, module: str) -> bool:
        return module.endswith(self._copied)


def _refuse_variants(document: Document, cfg: TypedConfig) -> None:
    switches = (key for key in document if key.startswith("use_") or key.endswith("_config"))
    found = [key for key in (*_VARIANTS, *switches) if document.get(key) and key not in _HARMLESS]
    if cfg.get("peft_type", str, "LORA").upper() != "LORA":
        found.insert(0, "peft_type")
    if found:
        raise RefusedError(
            f"{cfg.where} has {found[0]} = {show(document[found[0]])}, and weightferry merges "
            "only plain LoRA and rsLoRA (not DoRA, for one). Merge it with peft, then convert that."
        )
    if (start := str(document.get("init_lora_weights", True))).lower() not in _KEEPS_THE_BASE:
        cfg.findings.object_to(
            "init_lora_weights",
            f"{cfg.where} has init_lora_weights = {show(start)}, which changes the base model "
            "before training. The merge is right only into that changed base, or once peft has "
            "saved the adapter with path_initial_model_for_weight_conversion.",
        )


def written(
    updates: Mapping[str, Update],
    parameters: Collection[str],
    candidates: Collection[str] | None,
    general: tuple[int, float] | None,
    base_name: str | None,
) -> Document:
    """`updates` by module or parameter name.

    `candidates` are all the modules that could have had one, or None if a tower has more.
    """
    common = Counter((update.rank, update.alpha) for update in updates.values())
    rank, alpha = general or common.most_common(1)[0][0]
    # To transformers 5, a router is a parameter and no longer a module.
    keyed = {f"{name}.weight": u for name, u in updates.items() if _leaf(name) == "gate"}
    keyed |= updates
    document = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _number(alpha),
        "lora_dropout": 0.0,
        "use_rslora": next(iter(updates.values())).stabilised,
        "rank_pattern": {name: u.rank for name, u in keyed.items() if u.rank != rank},
        "alpha_pattern": {n: _number(u.alpha) for n, u in keyed.items() if u.alpha != alpha},
        "target_modules": _targets(updates, parameters, candidates),
    }
    if parameters:  # releases before 0.17 reject these keys
        document |= {"target_parameters": sorted(parameters), "peft_version": "0.19.1"}
    return document


def _targets(
    adapted: Collection[str], parameters: Collection[str], candidates: Collection[str] | None
) -> list[str]:
    """Short names where they are exact. With transformers 5, peft takes some for experts too."""
    modules = [name for name in adapted if name not in parameters]
    partly = {_leaf(name) for name in candidates or () if name not in adapted}
    in_full = parameters or candidates is None
    names = {name if in_full or _leaf(name) in partly else _leaf(name) for name in modules}
    # That release has one module for all of a layer's experts, and the one before has one for each.
    return sorted(names | {re.sub(r"(?<=\.experts\.)\d+\.", "", name) for name in names})


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _number(value: float) -> float:
    return int(value) if value == int(value) else value
