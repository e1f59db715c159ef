"""The same function under another architecture: what a target needs changed in the weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import msgspec

from weightferry.errors import RefusedError, some
from weightferry.model import Model
from weightferry.model.architecture import SCALES, Architecture
from weightferry.model.comparing import real_differences
from weightferry.model.findings import Findings
from weightferry.model.weights import Weight, shapes
from weightferry.tensors import Tensor, Zeros, concat
from weightferry.tensors.arithmetic import offset, scale
from weightferry.tensors.padding import Padded

BIASES = ("qkv_bias", "attention_out_bias", "mlp_bias")

# For each feature that the weights can make up for: from which architectures to which.
_CAN_RESTATE: dict[str, Callable[[Architecture, Architecture], bool]] = {
    "rope_interleaved": lambda old, new: True,
    "zero_centered_norms": lambda old, new: True,
    "vocab_size": lambda old, new: new.vocab_size > old.vocab_size,
    "tie_word_embeddings": lambda old, new: not new.tie_word_embeddings,
    "embedding_scale": lambda old, new: new.embedding_scale == 1 and not new.tie_word_embeddings,
    "residual_scale": lambda old, new: new.residual_scale == 1 and not old.post_norms,
    "logit_scale": lambda old, new: new.logit_scale == 1 and not new.tie_word_embeddings,
    "attention_scale": lambda old, new: (
        not (old.qk_norm or old.qk_l2_norm_layers or old.latent_attention)
    ),
    "qkv_bias": lambda old, new: new.qkv_bias,
    "attention_out_bias": lambda old, new: new.attention_out_bias,
    "mlp_bias": lambda old, new: new.mlp_bias,
}


def losses(old: Architecture, new: Architecture) -> list[str]:
    """The features in which `new` computes something else, whatever is done to the weights."""
    return [
        name
        for name in real_differences(old, new)
        if not (name in _CAN_RESTATE and _CAN_RESTATE[name](old, new))
    ]


def worked_in(old: Architecture, new: Architecture) -> set[str]:
    """The features that differ, and that the weights make up for."""
    return set(real_differences(old, new)) - set(losses(old, new))


def folded_scales(old: Architecture, new: Architecture) -> dict[str, float]:
    """For each scale that the weights make up for, what they are multiplied by."""
    changed = worked_in(old, new)
    return {name: old.scale(name) / new.scale(name) for name in SCALES if name in changed}


def untied_if_needed(
    ours: Architecture, hold: Callable[[Architecture], Architecture]
) -> Architecture:
    """What a target `hold`s of it. A scale can go into the embedding or the head only if untied."""
    held = hold(ours)
    if ours.tie_word_embeddings and {"embedding_scale", "logit_scale"} & {*losses(ours, held)}:
        untied = hold(msgspec.structs.replace(ours, tie_word_embeddings=False))
        return min(held, untied, key=lambda theirs: len(losses(ours, theirs)))
    return held


def needs_new_weights(old: Architecture, new: Architecture) -> bool:
    """Whether `new` has weights that restating could only make up."""
    have = shapes(old)
    return any(
        have.get(weight) != shape
        and weight.part != "bias"
        and weight.role not in ("embedding", "head")
        for weight, shape in shapes(new).items()
    )


def closest(ours: Architecture, candidates: Mapping[str, Architecture], named: str | None) -> str:
    """The one that loses least; then the one named; then the one that changes least; the first."""

    def cost(name: str) -> tuple[int, bool, int]:
        theirs = candidates[name]
        return len(losses(ours, theirs)), name != named, len(real_differences(ours, theirs))

    return min(candidates, key=cost)


def restate(model: Model, new: Architecture, findings: Findings) -> Model:
    """Give a model the architecture `new`. The caller answers for its `losses`."""
    old = model.architecture
    if new == old:
        return model
    weights = restate_weights(model.weights, old, new, findings)
    return replace(model, architecture=new, weights=_complete(weights, new, findings))


def restate_weights(
    given: Mapping[Weight, Tensor], old: Architecture, new: Architecture, findings: Findings
) -> dict[Weight, Tensor]:
    changed, weights = worked_in(old, new), dict(given)

    def change(roles: tuple[str, ...], how: Callable[[Tensor], Tensor]) -> None:
        weights.update({w: how(tensor) for w, tensor in weights.items() if w.role in roles})

    if "tie_word_embeddings" in changed:
        weights[Weight("head")] = weights[Weight("embedding")]
    if new.vocab_size != old.vocab_size:
        change(("embedding", "head"), lambda tensor: _with_rows(tensor, new.vocab_size))
    if "rope_interleaved" in changed:
        in_heads = "q", "k", "q_norm", "k_norm", "q_up"
        change(in_heads, lambda tensor: _swap_rope_layout(tensor, old, old.head_dim))
        change(("kv_down",), lambda tensor: _swap_rope_layout(tensor, old, tensor.shape[0]))

    for name, factor in folded_scales(old, new).items():
        change(SCALES[name], partial(scale, factor=factor))
        roles = dict.fromkeys(w.role for w in weights if w.role in SCALES[name])
        findings.note(
            f"Changed the {' and '.join(roles)} weights: {name} is multiplied in, which can round."
        )
    if "zero_centered_norms" in changed:
        amount = 1.0 if old.zero_centered_norms else -1.0
        weights |= {w: offset(tensor, amount) for w, tensor in weights.items() if w.is_norm_gain}
        findings.note(
            f"Changed the norm weights by {amount:+g}, since only one side stores them centred on "
            "zero. In 16 bits that can round; --dtype float32 avoids it."
        )
    return weights


def _complete(
    weights: dict[Weight, Tensor], architecture: Architecture, findings: Findings
) -> dict[Weight, Tensor]:
    complete: dict[Weight, Tensor] = {}
    for weight, shape in shapes(architecture).items():
        tensor = weights.pop(weight, None)
        if tensor is None and weight.part == "bias":
            tensor = Zeros(shape, complete[weight._replace(part="weight")].dtype)
            findings.note("The target has biases that the source lacks. They are written as zeros.")
        if tensor is None or tensor.shape != shape:
            raise RefusedError(
                f"The target needs a weight that the source does not have: {weight} of shape "
                f"{list(shape)}. No flag makes one up; choose another target."
            )
        complete[weight] = tensor
    if weights:
        findings.leave_behind(f"weights that the target has no place for: {some(weights)}")
    return complete


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    if rows <= tensor.shape[0]:
        return tensor.narrow(0, 0, rows)
    return Padded(tensor, rows)


def _swap_rope_layout(tensor: Tensor, old: Architecture, head_rows: int) -> Tensor:
    """Reorder the rotated rows of each head, from neighbouring pairs to halves or back."""
    rest, rotated = tensor.shape[1:], old.rotary_dim
    count, before = tensor.shape[0] // head_rows, head_rows - rotated if old.latent_attention else 0
    heads = tensor.reshape((count, head_rows, *rest))
    first, turning, last = heads.split(1, [before, rotated, head_rows - before - rotated])
    grid = (rotated // 2, 2) if old.rope_interleaved else (2, rotated // 2)
    swapped = turning.reshape((count, *grid, *rest)).permute(0, 2, 1, *range(3, 3 + len(rest)))
    return concat([first, swapped.reshape(turning.shape), last], axis=1).reshape(tensor.shape)
