"""LoRA adapters as Megatron-Bridge saves them. NeMo 2 stores the same tensors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from weightferry.containers import dcp
from weightferry.containers.documents import read_yaml
from weightferry.errors import DamagedError, RefusedError
from weightferry.formats.interface import ReadOptions
from weightferry.formats.megatron import (
    arguments,
    engine_names,
    global_keys,
    iterations,
    model_config,
    names,
)
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings, Model, Weight
from weightferry.model.adapter import (
    HEAD,
    Adapter,
    Update,
    take_factors,
    take_replaced,
    unfuse,
    untied,
)
from weightferry.model.inventory import Inventory
from weightferry.model.rules import Rule, bind
from weightferry.model.stated import Stated, show
from weightferry.model.weights import shapes
from weightferry.storage import Location
from weightferry.tensors import Tensor, Zeros, concat

CANONICAL = "CanonicalLoRA"  # has an adapter for each part of a fused layer

_KINDS = ("LoRA", "VLMLoRA", CANONICAL)
_EXPERT_RANKS = "expert_tensor_parallel_size"
_B, _A = ".linear_out.weight", ".linear_in.weight"
_HEAD_B = names.HEAD.replace(".weight", ".adapter" + _B)


class Run(NamedTuple):
    """What a framework's own files say of the training run."""

    peft: Stated
    architecture: Architecture  # but for vocab_size
    vocab_size: int | None
    layout: Layout
    always_halves: bool = False  # whether it shards `b` of linear_fc1 as gate and up, gated or not


def holds(location: Location, options: ReadOptions) -> bool:
    file = iterations.find(location, options.iteration) / model_config.RUN_CONFIG
    return file.is_file() and bool(read_yaml(file).get("peft"))


def read(
    location: Location, base: Model | None, options: ReadOptions, findings: Findings
) -> Adapter:
    folder = iterations.find(location, options.iteration)
    file = folder / model_config.RUN_CONFIG
    # An adapter carries no settings along, so none of them is a reason to stop.
    stated = model_config.stated_in(file, options, Findings())
    run = Run(
        settings_of(read_yaml(file)["peft"], file),
        model_config.TABLE.architecture(stated, vocab_size=1),
        stated.get("vocab_size", int),
        arguments.layout(stated),
    )
    adapter = from_weights(folder, run, base, findings)
    return replace(adapter, base_name=stated.get("hf_model_id", str))


def settings_of(section: Any, file: Location) -> Stated:
    if not isinstance(section, dict) or "alpha" not in section:
        raise DamagedError(file, "it does not record the adapter's class and alpha")
    if (kind := model_config.name_of(section)) not in _KINDS:
        raise RefusedError(
            f"{file}: the adapter is {show(kind)}, and weightferry reads only {', '.join(_KINDS)}. "
            "Merge it in the framework that trained it, then convert the result."
        )
    return Stated(section, file)


def from_weights(
    folder: Location,
    run: Run,
    base: Model | None,
    findings: Findings,
    rules: Sequence[Rule] = names.RULES,
    strip: global_keys.Rename = str,
) -> Adapter:
    tensors, keys = _assembled(folder, run.architecture, findings, strip)
    rows = base.architecture.vocab_size if base else run.vocab_size
    if (head := tensors.get(_HEAD_B)) and head.shape:
        rows = rows or head.shape[0]
        tensors[_HEAD_B] = head.narrow(0, 0, min(rows, head.shape[0]))  # without the padding
    architecture = structs.replace(run.architecture, vocab_size=rows or 1)
    inventory, every = Inventory(folder, tensors, findings, keys), shapes(untied(architecture))

    updates: dict[Weight, Update] = {}
    for rule, name, (members, *_) in bind(rules, every):
        if len(every[members[0]]) != 2:
            continue
        module = name.removesuffix(".weight") + ".adapter"
        choices = [(module, members)]
        if len(members) > 1:
            choices += [(f"{module}.adapter_{w.role.rpartition('_')[2]}", [w]) for w in members]
        for prefix, weights in choices:
            if not (factors := take_factors(inventory, prefix + _B, prefix + _A)):
                continue
            b, a = factors
            halves = run.always_halves or architecture.gated_mlp
            if ".linear_fc1." in prefix and len(weights) == 1 and halves:
                b = _unshuffled(b, run.layout.tp if weights[0].expert is None else run.layout.etp)
            update = Update(b, a, run.peft.get("alpha", float, a.shape[0]))
            fusing = rule if len(weights) > 1 else Rule(rule.name)
            shown = f"{folder}: {inventory.stored_name(prefix + _B)}"
            parts = unfuse(update, fusing, [every[w] for w in weights], architecture, shown)
            if weights[0].role == "expert_down" and run.layout.etp > 1:
                parts = [_across_expert_ranks(parts[0], run, findings)]
            updates.update(zip(weights, parts, strict=True))
    replaced = take_replaced(rules, inventory, architecture, findings)
    inventory.close()
    return Adapter(
        folder, untied(architecture) if HEAD in updates else architecture, updates, replaced
    )


def _across_expert_ranks(update: Update, run: Run, findings: Findings) -> Update:
    """What an adapter on an expert's linear_fc2 computes under expert tensor parallelism.

    Bridge does not add up the ranks' parts of `a @ x`, so each rank pairs only its own columns of
    `a` with its own rows of `b`. Every rank then gathers the whole result, and the ranks' results
    are added. That is `ranks` times the diagonal blocks of `b @ a`, which is again of low rank.
    """
    ranks, peft = run.layout.etp, run.peft
    is_known = (
        peft.has_key("sequence_parallel_input_regather")  # as in the release that we compared with
        and not peft.raw("experts_shared_outer_loras")
        and not peft.raw("a2a_experimental")
        and update.b.shape[0] % ranks == update.a.shape[1] % ranks == 0
    )
    if not is_known:
        if _EXPERT_RANKS not in findings.objected_to:
            findings.object_to(
                _EXPERT_RANKS,
                f"{peft.where}: the adapter trains the experts' linear_fc2 with expert tensor "
                f"parallelism of {ranks}. The framework may then compute something other than "
                "B @ A, which is what would be merged.",
            )
        return update
    b, a = _block_diagonal(update.b.chunk(0, ranks)), _block_diagonal(update.a.chunk(1, ranks))
    # Once for the sum over ranks, and once because alpha is divided by the larger rank.
    return Update(b, a, update.alpha * ranks * ranks)


def _block_diagonal(blocks: Sequence[Tensor]) -> Tensor:
    zeros = Zeros(blocks[0].shape, blocks[0].dtype)
    rows = [
        concat([block if column == row else zeros for column in range(len(blocks))], 1)
        for row, block in enumerate(blocks)
    ]
    return concat(rows)


def _unshuffled(b: Tensor, ranks: int) -> Tensor:
    """Rows that are not gate and up, but were saved so: each rank's first half, then its second."""
    if b.shape[0] % (2 * ranks):
        return b
    halves = b.reshape((2, ranks, b.shape[0] // (2 * ranks), b.shape[1]))
    return halves.permute(1, 0, 2, 3).reshape(b.shape)


def _assembled(
    folder: Location, architecture: Architecture, findings: Findings, strip: global_keys.Rename
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """By the names in the rules, with one tensor for each layer and expert; and their keys."""
    if (backend := global_keys.backend_of(folder)) != "torch_dist":
        raise RefusedError(f"{folder} is an adapter in {backend}. Save it as torch_dist.")
    index, common = dcp.DistributedCheckpoint(folder), ".mlp.all_experts."

    def rename(key: str) -> str:
        """A matrix that all experts share has no axis for them."""
        text = engine_names.from_engine(strip(key))
        name = names.Name.parse(text)
        if name.in_experts and index.is_tensor(key):
            axes = len(index.tensor(key).shape) - (name.layer is None)
            numbered = any(part.isdecimal() for part in text.split("experts.")[-1].split("."))
            if axes == 2 and not numbered:
                return re.sub(r"\.mlp(\.experts)+\.", common, text)
        return text

    assembled = global_keys.read_torch_dist(index, folder, findings, rename)
    tensors, keys = {}, {}
    for text, tensor in assembled.tensors.items():
        name = names.as_in_rules(text, architecture)
        for expert in range(architecture.num_experts if common in name else 1):
            each = name.replace(common, f".mlp.experts.{expert}.")
            tensors[each], keys[each] = tensor, assembled.keys[text]
    return tensors, keys
