"""LoRA adapters as Megatron-Bridge saves them. NeMo 2 stores the same tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import hybrid_names, names, providers
from weightferry.dialects.megatron.blocks import RULES, heads, mamba
from weightferry.dialects.megatron.bridge import post_norms, provided
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import arguments, model_config, pattern
from weightferry.dialects.megatron.sharding import SECTIONS
from weightferry.dialects.megatron.source import qwen_release, run_settings
from weightferry.errors import DamagedError, RefusedError, show
from weightferry.findings import Findings
from weightferry.mapping.adapters import take_factors, take_replaced, unfuse
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Rule, bind
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, Weight
from weightferry.model.adapter import Adapter, AdapterSummary, Update, untied
from weightferry.model.params import HEAD
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor, Zeros, concat

CANONICAL = "CanonicalLoRA"  # has an adapter for each part of a fused layer

ALL_EXPERTS = ".mlp.all_experts."  # in the name of a matrix that all experts share

_KINDS = ("LoRA", "VLMLoRA", CANONICAL)
_EXPERT_RANKS = "expert_tensor_parallel_size"
_TARGETS = "target_modules"
_POST_NORM = f".{post_norms.NORM}."
_B, _A = ".linear_out.weight", ".linear_in.weight"
_HEAD_B = heads.HEAD.replace(".weight", ".adapter" + _B)


class AdapterRun(NamedTuple):
    """What a framework's own files say of the training run."""

    peft: TypedConfig
    architecture: Architecture  # but for vocab_size
    vocab_size: int | None
    layout: Layout
    always_halves: bool = False  # whether it shards `b` of linear_fc1 as gate and up, gated or not


def read(state: StateDict, base: Model | None, options: ReadOptions, findings: Findings) -> Adapter:
    file = state.configs[model_config.RUN_CONFIG]
    # An adapter carries no settings along, so none of them is a reason to stop.
    cfg = model_config.config_in(file, options, Findings())
    run = AdapterRun(
        settings_of(file.values["peft"], file.where),
        run_settings.of_bridge(cfg, vocab_size=1),
        cfg.get("vocab_size", int),
        arguments.layout(cfg),
    )
    rules: Sequence[Rule] = RULES
    origin = Model(run.architecture, {})
    if provider := providers.named_in(cfg):
        origin = provided.with_origin(provider, origin, cfg)
        state = provided.with_plain_names(provider, state, run.architecture, cfg)
        rules = [*provider.rules, *RULES]
    elif pattern.is_stated(cfg):
        state = hybrid_names.with_plain_names(state, pairs=pattern.has_pairs(cfg))
    adapter = from_weights(_with_joined_sections(state), run, base, findings, rules)
    family = qwen_release.with_release(origin, cfg).family
    return replace(adapter, family=family, base_name=cfg.get("hf_model_id", str))


def summarise(state: StateDict, findings: Findings) -> AdapterSummary:
    file = state.configs[model_config.RUN_CONFIG]
    base = model_config.config_in(file, ReadOptions(), Findings()).get("hf_model_id", str)
    return summary_of(state, settings_of(file.values["peft"], file.where), base)


def summary_of(state: StateDict, peft: TypedConfig, base_model: str | None) -> AdapterSummary:
    modules = {name.partition(".adapter.")[0] for name in state.tensors if ".adapter." in name}
    return AdapterSummary(
        kind=model_config.name_of(peft.raw("_target_")),
        rank=peft.get("dim", int),
        alpha=peft.get("alpha", float),
        targets=sorted({module.rpartition(".")[2] for module in modules}),
        base_model=base_model,
        bytes=sum(tensor.nbytes for tensor in state.tensors.values()),
    )


def _with_joined_sections(state: StateDict) -> StateDict:
    """Bridge saves `b` of Mamba's in_proj in sections, as it does the weight."""
    tensors, keys = dict(state.tensors), dict(state.stored_names)
    for whole in [name.removesuffix(".z") for name in tensors if name.endswith(_B + ".z")]:
        sections = [f"{whole}.{key}" for key in mamba.SECTION_KEYS.split()]
        kinds = {(t.shape[1:], t.dtype) if (t := tensors.get(name)) else None for name in sections}
        if len(kinds) == 1 and tensors[sections[0]].shape:
            tensors[whole] = concat([tensors.pop(name) for name in sections])
            keys[whole] = keys[sections[0]]
    return replace(state, tensors=tensors, stored_names=keys)


def settings_of(section: Any, file: object) -> TypedConfig:
    if not isinstance(section, dict) or "alpha" not in section:
        raise DamagedError(file, "it does not record the adapter's class and alpha")
    if (kind := model_config.name_of(section)) not in _KINDS:
        raise RefusedError(
            f"{file}: the adapter is {show(kind)}, and weightferry reads only {', '.join(_KINDS)}. "
            "Merge it in the framework that trained it, then convert the result."
        )
    return TypedConfig(section, file)


def from_weights(
    state: StateDict,
    run: AdapterRun,
    base: Model | None,
    findings: Findings,
    rules: Sequence[Rule] = RULES,
) -> Adapter:
    folder, (tensors, keys) = state.where, _for_each_expert(state, run.architecture)
    rows = base.architecture.vocab_size if base else run.vocab_size
    if (head := tensors.get(_HEAD_B)) and head.shape:
        rows = rows or head.shape[0]
        tensors[_HEAD_B] = head.narrow(0, 0, min(rows, head.shape[0]))  # without the padding
    architecture = run.architecture.replace(vocab_size=rows or 1)
    inventory, every = Inventory(folder, tensors, findings, keys), untied(architecture).shapes()

    updates: dict[Weight, Update] = {}
    bound = list(bind(rules, every))
    built = {members[0]: name for _, name, (members, *_) in reversed(bound)}  # by the first rule
    normed = {name.partition(_POST_NORM)[0] for name in built.values() if _POST_NORM in name}
    if normed:
        post_norms.report_on_adapter(architecture, base.architecture if base else None, findings)
    for rule, name, (members, *_) in bound:
        if len(every[members[0]]) != 2:
            continue
        module = name.removesuffix(".weight") + ".adapter"
        choices = [(module, members)]
        if len(members) > 1 and (fusion := architecture.param(members[0]).fusion):
            part_of = dict(zip(fusion.roles, fusion.parts, strict=True))
            choices += [(f"{module}.adapter_{part_of[w.role]}", [w]) for w in members]
        for prefix, weights in choices:
            if not (factors := take_factors(inventory, prefix + _B, prefix + _A)):
                continue
            b, a = factors
            has_norm = name.removesuffix(".weight") in normed
            if step := "a norm" if has_norm else _step_in_module(weights[0], architecture):
                _object_to_late_update(name, step, run, findings)
            halves = run.always_halves or architecture.gated_mlp
            if ".linear_fc1." in prefix and len(weights) == 1 and halves:
                b = _unshuffled(b, run.layout.tp if weights[0].expert is None else run.layout.etp)
            if ".self_attention.in_proj." in prefix and b.shape[0] % run.layout.tp == 0:
                # Unlike a delta net's weight, it is saved with each rank's rows together.
                b = SECTIONS.join(b.chunk(0, run.layout.tp), 0, [every[w][0] for w in weights])
            update = Update(b, a, run.peft.get("alpha", float, a.shape[0]))
            fusing = rule if len(weights) > 1 else Rule(rule.name)
            shown = f"{folder}: {inventory.stored_name(prefix + _B)}"
            block = architecture.block_of(weights[0])
            shapes = [every[w] for w in weights]
            # Where the keys give the values too, Megatron has rows for values that it never uses.
            idle = shapes[-1:] if [w.role for w in weights] == ["q", "k"] else []
            parts = unfuse(update, fusing, shapes + idle, block, shown)[: len(weights)]
            if weights[0].role == "expert_down" and run.layout.etp > 1:
                parts = [_across_expert_ranks(parts[0], run, findings)]
            updates.update(zip(weights, parts, strict=True))
    replaced = take_replaced(rules, inventory, architecture, findings)
    inventory.close()
    return Adapter(
        folder, untied(architecture) if HEAD in updates else architecture, updates, replaced
    )


def _step_in_module(weight: Weight, a: Architecture) -> str | None:
    """What the module of a head or a router does besides multiplying."""
    if weight == HEAD and a.final_logit_softcapping:
        return "the cap on the logits"
    if weight.role == "router" and a.learned_router_scales:
        return "a norm and a scale"
    is_ernie = a.router_bias and a.router_score == "softmax"
    return "a softmax" if weight.role == "router" and is_ernie else None


def _object_to_late_update(name: str, step: str, run: AdapterRun, findings: Findings) -> None:
    """The adapter is added to the output of a whole module, which here does more than multiply."""
    if _TARGETS not in findings.objected_to:
        findings.object_to(
            _TARGETS,
            f"{run.peft.where}: the adapter trains {name.split('.')[-2]}. In this model that "
            f"module also applies {step}, which the adapter's output bypasses. No merged weight "
            "and no PEFT adapter computes that, so train an adapter without this module.",
        )


def _across_expert_ranks(update: Update, run: AdapterRun, findings: Findings) -> Update:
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


def _for_each_expert(
    state: StateDict, architecture: Architecture
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors under the names in the rules, and the keys that they came from."""
    tensors, keys = {}, {}
    for text, tensor in state.tensors.items():
        name = names.as_in_rules(text, architecture)
        for expert in range(architecture.num_experts if ALL_EXPERTS in name else 1):
            each = name.replace(ALL_EXPERTS, f".mlp.experts.{expert}.")
            tensors[each], keys[each] = tensor, state.stored_names[text]
    return tensors, keys
