"""Reads a PEFT adapter. Its names are those of the family's rules, with peft's endings."""

from dataclasses import replace

from weightferry.dialects.hf import adapter_config, config, peft_limits
from weightferry.dialects.hf.adapter_config import AdapterConfig
from weightferry.dialects.hf.experts import DeclaredTranspose
from weightferry.dialects.hf.family import Family
from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.mapping.adapters import take_factors, take_replaced, unfuse
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Rule, Transpose, bind
from weightferry.mapping.wrappers import unwrapped
from weightferry.model import Architecture, Model, Weight
from weightferry.model.adapter import Adapter, Update, untied
from weightferry.model.blocks.embedding import Embedding
from weightferry.model.blocks.towers import OpaqueTower
from weightferry.model.params import EMBEDDING, HEAD
from weightferry.plan import Check
from weightferry.state_dict import StateDict
from weightferry.tensors import Shape, Tensor
from weightferry.tensors.low_rank import as_matrix

PREFIX = "base_model.model."
LINEAR = ".lora_B.weight", ".lora_A.weight"
# An embedding is [in, out] to peft, so each of these is the transpose of the other factor.
LOOKUP = ".lora_embedding_A", ".lora_embedding_B"
WRAPPED = ".base_layer"
# Since this release, `b @ a` has the shape of one expert's stored matrix, not of its transpose.
SWAPPED_SINCE = (0, 19, 1)


def read(state: StateDict, base: Model | None, findings: Findings) -> Adapter:
    folder = state.where
    assert base  # PEFT records too little of its base to be read without it
    settings = AdapterConfig(*state.configs[adapter_config.NAME], findings)
    family, architecture = as_trained(base, None)
    tensors, stored_names = _without_wrappers(state.tensors, family, findings)
    ends = {w: name for _, name, ((w,),) in bind(family.rules, dict.fromkeys((EMBEDDING, HEAD)))}
    for name in ends.values():
        if name in tensors and tensors[name].shape:  # training may have added tokens
            architecture = architecture.replace(vocab_size=tensors[name].shape[0])

    inventory, apart = Inventory(folder, tensors, findings, stored_names), untied(architecture)
    updates = _take_updates(inventory, family, apart, settings)
    updates |= _take_tower_updates(inventory, list(tensors), family, base, settings, findings)
    replaced = take_replaced(family.rules, inventory, apart, findings)
    replaced |= {
        weight: inventory.take(name)
        for name, tensor in tensors.items()
        if (weight := _in_tower(name, family)) in base.weights
        and tensor.shape == base.weights[weight].shape
        and not findings.drops(stored_names[name])
    }
    adapter = Adapter(
        folder,
        architecture,
        updates,
        replaced,
        family.model_type,
        settings.base_name,
        state.files,
    )
    inventory.close()
    if architecture.tie_word_embeddings:
        copied = {w for w, name in ends.items() if settings.has_own_copy(name.rpartition(".")[0])}
        return _on_tied_base(adapter, copied, settings.keeps_tie, findings)
    return adapter


def as_trained(base: Model, asked: str | None) -> tuple[Family, Architecture]:
    """The base as peft sees it. Its own config may order RoPE's rows as an export would not."""
    family, held = config.choose_family(base, asked)
    original = config.original_of(base)
    if original and original.latent_attention:  # whose classes alone have such a key
        held = held.replace(rope_interleaved=original.rope_interleaved)
    return family, held


def _without_wrappers(
    stored: dict[str, Tensor], family: Family, findings: Findings
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Whole weights get the names that they have without peft's wrappers."""
    short = {key: unwrapped(key).removeprefix(PREFIX) for key in stored}
    roots = {rule.name.partition(".")[0] for rule in family.rules}
    names: dict[str, str] = {}
    for key, name in short.items():
        if ".original_module." in name:
            findings.skip("the adapter's untrained copies of modules_to_save")
            continue
        if name.partition(".")[0] not in roots and not name.startswith(family.tower):
            # It was trained on the class without a head.
            name = family.prefix + name
        if ".lora_" not in name:
            name = name.replace(WRAPPED, "").replace(".modules_to_save.", ".")
        if name not in names or ".modules_to_save." in key:
            names[name] = key
    return {name: stored[key] for name, key in names.items()}, names


def _take_updates(
    inventory: Inventory, family: Family, architecture: Architecture, settings: AdapterConfig
) -> dict[Weight, Update]:
    every, updates = architecture.shapes(), dict[Weight, Update]()
    # In reverse, because peft wraps a module once for each parameter, the last one outermost.
    for rule, name, contents in reversed(list(bind(family.rules, every))):
        first, stacked = contents[0][0], rule.stacks(contents[0][0])
        if len(every[first]) != 2 or first in updates:
            continue
        module, parts = name.rpartition(".")[0], [every[weight] for weight in contents[0]]
        targeted = any(f".{name}".endswith(f".{end}") for end in settings.parameters)
        prefix = module
        if stacked and f"{module}{LINEAR[0]}" not in inventory:
            prefix += WRAPPED
        block = architecture.block_of(first)
        endings = LOOKUP if is_looked_up(first, architecture) and not targeted else LINEAR
        if (stacked and not targeted) or not (
            factors := take_factors(inventory, *(prefix + ending for ending in endings))
        ):
            continue
        shown = f"{inventory.where}: {inventory.stored_name(prefix + endings[0])}"
        pairs = [factors if endings is LINEAR else (_t(factors[0]), _t(factors[1]))]
        if stacked:
            pairs = _unstack(*factors, len(contents), rule, parts, settings, shown)
        key = name if targeted else module
        rank, alpha = settings.ranks[key], settings.alphas[key]
        is_old = settings.version < peft_limits.SCALES_EMBEDDINGS_SINCE
        if is_old and peft_limits.has_scaled_module(first, architecture):
            alpha /= architecture.embedding_scale  # it was added after the scale
        for member, (b, a) in zip(contents, pairs, strict=True):
            if a.shape[0] != rank:
                raise DamagedError(
                    shown, f"it has rank {a.shape[0]}, but {settings.where} says {rank}"
                )
            update = Update(b, a, alpha, settings.stabilised)
            updates.update(zip(member, unfuse(update, rule, parts, block, shown), strict=True))
    return {weight: updates[weight] for weight in every if weight in updates}


def is_looked_up(weight: Weight, a: Architecture) -> bool:
    """Whether it is a table of embeddings, and not the matrix of a linear layer."""
    return isinstance(a.block_of(weight), Embedding) and a.param(weight).use != "matrix"


def _in_tower(name: str, family: Family) -> Weight:
    return Weight(OpaqueTower.role, family.released_name(name.removeprefix("model.")))


def _take_tower_updates(
    inventory: Inventory,
    stored: list[str],
    family: Family,
    base: Model,
    settings: AdapterConfig,
    findings: Findings,
) -> dict[Weight, Update]:
    """An opaque tower has no rules, so each pair of matrices is matched to a weight by its name."""
    updates = {}
    for module in (name.removesuffix(LINEAR[0]) for name in stored if name.endswith(LINEAR[0])):
        weight = _in_tower(f"{module}.weight", family)
        shown = inventory.stored_name(module + LINEAR[0])
        shape = base.weights[weight].shape if weight in base.weights else ()
        if len(shape) < 2 or findings.drops(shown):
            continue
        names = module + LINEAR[0], module + LINEAR[1]
        if factors := take_factors(inventory, *names, dimensions=len(shape)):
            update = Update(*factors, settings.alphas[module], settings.stabilised)
            block = base.architecture.block_of(weight)
            (updates[weight],) = unfuse(update, Rule(module), [as_matrix(shape)], block, shown)
    return updates


def _t(matrix: Tensor) -> Tensor:
    return matrix.permute(1, 0)


def is_transposed(rule: Rule) -> bool:
    """Whether peft's product of the factors is the transpose of the neutral matrix."""
    return any(isinstance(step, Transpose) for step in rule.steps) and not _is_declared(rule)


def _is_declared(rule: Rule) -> bool:
    return any(isinstance(step, DeclaredTranspose) for step in rule.steps)


def _unstack(
    b: Tensor,
    a: Tensor,
    experts: int,
    rule: Rule,
    parts: list[Shape],
    settings: AdapterConfig,
    shown: str,
) -> list[tuple[Tensor, Tensor]]:
    """`a` has the experts one after another, and `b` has them interleaved."""
    rank, rows, columns = a.shape[0] // experts, sum(shape[0] for shape in parts), parts[0][1]
    if not rank or not a.shape[0] == b.shape[1] == rank * experts:
        raise DamagedError(shown, f"its shape {list(b.shape)} is not that of {experts} experts")
    if rows == columns and settings.version < SWAPPED_SINCE and not _is_declared(rule):
        raise RefusedError(
            f"{shown} is for square matrices, and before release 0.19.1 peft stored those one way "
            "round or the other. Merge it with the release that trained it."
        )
    flipped = is_transposed(rule) if rows == columns else b.shape[0] != rows
    pairs = zip(b.reshape((b.shape[0], rank, experts)).unstack(2), a.chunk(0, experts), strict=True)
    return [(_t(a), _t(b)) if flipped else (b, a) for b, a in pairs]


def _on_tied_base(
    adapter: Adapter, copied: set[Weight], keeps_tie: bool, findings: Findings
) -> Adapter:
    """peft trains the two ends apart unless told not to. What it only saved again is shared."""
    updates, replaced, ends = dict(adapter.updates), dict(adapter.replaced), (EMBEDDING, HEAD)
    complaint = f"{adapter.where} ties its embedding and its head, but they differ."
    shared = [replaced[end] for end in ends if end in replaced and (keeps_tie or end not in copied)]
    findings.checks += [Check(shared[0], other, complaint) for other in shared[1:]]
    if not keeps_tie and any(end in updates or end in copied for end in ends):
        replaced = dict.fromkeys(ends if shared else (), *shared[:1]) | replaced
        return replace(adapter, architecture=untied(adapter.architecture), replaced=replaced)

    replaced.pop(HEAD, None)
    if shared:
        replaced[EMBEDDING] = shared[0]
    if head := updates.pop(HEAD, None):
        first = updates.setdefault(EMBEDDING, head)
        findings.checks += [Check(first.b, head.b, complaint), Check(first.a, head.a, complaint)]
    return replace(adapter, updates=updates, replaced=replaced)
