"""Writes an adapter under the names that peft loads."""

from collections.abc import Collection, Sequence

from weightferry.dialects.hf import adapter_config, peft_limits
from weightferry.dialects.hf.adapter import (
    LINEAR,
    LOOKUP,
    PREFIX,
    WRAPPED,
    as_trained,
    is_looked_up,
    is_transposed,
)
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.mapping.adapters import fusion_of
from weightferry.mapping.rules import Rule, bind, write_weights
from weightferry.model import Architecture, Model, Weight
from weightferry.model.adapter import Adapter, Update, untied
from weightferry.model.compare import real_differences
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.tensors import DType, Tensor, concat, stack
from weightferry.tensors.arithmetic import cast


def write(
    adapter: Adapter, base: Model, asked: str | None, dtype: DType | None, findings: Findings
) -> StateDict:
    """`asked` is the family that `--model` names."""
    family, architecture = as_trained(base, asked)
    if not asked and "attention_scale" in real_differences(base.architecture, architecture):
        # An import has multiplied the other scales of such a model into its weights, unrecorded.
        findings.refusals.append(
            f"{adapter.where} is for a model that scales its attention as Granite does, and its "
            "values depend on that model's other scales. Name the model with --base."
        )
    adapter = adapter.in_layout_of(architecture, findings)
    _object_to_refused_modules(adapter, findings)
    # transformers builds no prediction layers, so those without an adapter need not be left out.
    idle = set(architecture.prediction_layers) - {weight.layer for weight in adapter.updates}
    every = {w: shape for w, shape in untied(architecture).shapes().items() if w.layer not in idle}
    of_experts = {_size(adapter.updates.get(w)) for w in every if _is_expert_matrix(w)}
    loaded = sorted(family.rules, key=lambda rule: not rule.in_memory)
    is_translated = family.model_type in peft_limits.TRANSLATED
    # Stored names also suit transformers 4 and the code that a release ships. But peft translates
    # them only for an adapter that is the same in every expert, and in every router.
    of_routers = {w in adapter.updates for w in every if w.role == "router" and w.part == "weight"}
    is_translated &= len(of_experts) == len(of_routers) == 1
    is_stacked = architecture.num_experts and not is_translated
    needs_loaded = is_stacked or architecture.has_tower
    rules = loaded if needs_loaded else family.rules
    rules = _stacked_first(rules) if is_stacked else rules
    general = next(iter(of_experts)) if len(of_experts) == 1 else None
    seen, tensors = set[Weight](), dict[str, Tensor]()
    updates, parameters, candidates, transposed = dict[str, Update](), [], [], False
    for rule, name, contents in bind(rules, every):
        held = [weight for member in contents for weight in member]
        if held[0] in seen or len(every[held[0]]) != 2:
            continue
        seen.update(held)
        module = name.rpartition(".")[0]
        candidates.append(module)
        if not any(weight in adapter.updates for weight in held):
            continue
        joined = [_joined(adapter, member, rule, name) for member in contents]
        (b, a, *_), endings = joined[0], LINEAR
        if rule.stacks(held[0]):
            if len(set(map(_size, joined))) > 1:
                raise RefusedError(f"peft takes one rank and one alpha for all of {name}.")
            b, a = _stacked(joined, is_transposed(rule))
            # peft wraps a module once for each parameter, the last one outermost.
            for key in (PREFIX + module + ending for ending in LINEAR):
                if key in tensors:
                    tensors[key.replace(module, module + WRAPPED)] = tensors.pop(key)
            parameters.append(name)
        elif peft_limits.is_parameter(held[0], name, is_translated=is_translated):
            parameters.append(name)
        elif is_looked_up(held[0], architecture):
            b, a, endings = b.permute(1, 0), a.permute(1, 0), LOOKUP
        else:
            transposed |= is_transposed(rule)
        updates[name if name in parameters[-1:] else module] = joined[0]
        for ending, factor in zip(endings, (b, a), strict=True):
            tensors[PREFIX + module + ending] = cast(factor, dtype or factor.dtype)
    if homeless := adapter.updates.keys() - seen:
        raise RefusedError(f"{family.model_type} has no {min(map(str, homeless))}. Pass --model.")

    if parameters:
        findings.warn(
            "The adapter is for experts or routers as transformers 5 holds them, so load it with "
            "that and peft 0.19.1, or later. Earlier releases may load it without an error, and "
            "not apply it to those."
        )
    wrapped = {name.rpartition(".")[0] if name in parameters else name for name in updates}
    tensors |= _whole_weights(adapter, loaded, architecture, wrapped)
    # transformers 5 loads a prefix such as `backbone.` under another name. peft matches the end.
    prefix = "" if all(rule.in_memory for rule in rules) or needs_loaded else family.prefix
    document = adapter_config.written(
        {name.removeprefix(prefix): update for name, update in updates.items()},
        [name.removeprefix(prefix) for name in parameters],
        None if architecture.has_tower else [name.removeprefix(prefix) for name in candidates],
        general,
        adapter.base_name,
    )
    if any(peft_limits.has_scaled_module(weight, architecture) for weight in adapter.updates):
        document.setdefault("peft_version", ".".join(map(str, peft_limits.SCALES_EMBEDDINGS_SINCE)))
    config = ConfigFile(document | {"fan_in_fan_out": transposed})
    findings.note(
        f"The adapter's tensors are named for a {family.model_type} model. To name them for "
        "another family, pass --model or --base."
    )
    return StateDict(configs={adapter_config.NAME: config}, tensors=tensors, files=adapter.files)


def _object_to_refused_modules(adapter: Adapter, findings: Findings) -> None:
    if any(weight.role == peft_limits.REFUSED_ROLE for weight in adapter.updates):
        findings.object_to(
            "target_modules",
            f"{adapter.where} trains Mamba's out_proj, and peft refuses to load an adapter on "
            "that. Merge it into its base model with --lora.",
        )


def _stacked_first(rules: Sequence[Rule]) -> list[Rule]:
    return sorted(rules, key=lambda rule: "{expert}" in rule.name)


def _whole_weights(
    adapter: Adapter, rules: Sequence[Rule], a: Architecture, wrapped: Collection[str]
) -> dict[str, Tensor]:
    """Those that the adapter replaces. The modules in `wrapped` are inside peft's own layer."""
    if whole := [weight for weight in adapter.replaced if weight.expert is not None]:
        raise RefusedError(
            f"{adapter.where} trains experts whole and not through LoRA, such as {whole[0]}, and "
            "peft could not load those from the output. Merge it into its base model with --lora."
        )
    tensors = {}
    for name, tensor in write_weights(rules, adapter.replaced, a).items():
        owners = (name.rsplit(".", depth)[0] for depth in (1, 2))
        owner = next((each for each in owners if each in wrapped), None)
        tensors[PREFIX + (name.replace(owner, owner + WRAPPED) if owner else name)] = tensor
    return tensors


def _is_expert_matrix(weight: Weight) -> bool:
    return weight.expert is not None and weight.part == "weight"


def _size(update: Update | None) -> tuple[int, float] | None:
    return update and (update.rank, update.alpha)


def _joined(adapter: Adapter, member: Sequence[Weight], rule: Rule, name: str) -> Update:
    parts = [adapter.updates[weight] for weight in member if weight in adapter.updates]
    if len(parts) < len(member) or any(part.a is not parts[0].a for part in parts):
        raise RefusedError(
            f"peft takes one adapter for all of {name}, and {adapter.where} trains its parts "
            "separately. Merge it into its base model with --lora."
        )
    (b,) = fusion_of(rule).apply(
        [part.b for part in parts], adapter.architecture.block_of(member[0])
    )
    return parts[0]._replace(b=b)


def _stacked(experts: Sequence[Update], transposed: bool) -> tuple[Tensor, Tensor]:
    """`a` has the experts one after another, and `b` has them interleaved."""
    pairs = [(u.a.permute(1, 0), u.b.permute(1, 0)) if transposed else (u.b, u.a) for u in experts]
    b = stack([b for b, _ in pairs], 2)
    return b.reshape((b.shape[0], b.shape[1] * len(pairs))), concat([a for _, a in pairs])
