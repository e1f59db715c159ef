"""Commits the known slips on a Hugging Face folder, in torch, the way a faulty converter would."""

import re

import torch

from support import models


def _fused(tensors, groups):
    """Each of the groups has its share of every tensor."""
    shares = [tensor.chunk(groups) for tensor in tensors]
    return torch.cat([share[group] for group in range(groups) for share in shares])


def _cut(fused, sizes, groups):
    pieces = [group.split([size // groups for size in sizes]) for group in fused.chunk(groups)]
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def _together(projections, how):
    def slip(weights, config):
        changes = {}
        for name in weights:
            if f".{projections[0]}_proj." in name:
                names = [name.replace(f"{projections[0]}_proj", f"{p}_proj") for p in projections]
                changes |= zip(names, how([weights[n] for n in names], config), strict=True)
        return changes

    return slip


def _regrouped(projections, true, assumed):
    def how(tensors, config):
        known = {"heads": config["num_key_value_heads"], "rows": len(tensors[0])}
        fused = _fused(tensors, known.get(true, true))
        return _cut(fused, [len(tensor) for tensor in tensors], known.get(assumed, assumed))

    return _together(projections, how)


def _each(pattern, how):
    return lambda weights, config: {
        name: how(tensor, config) for name, tensor in weights.items() if re.search(pattern, name)
    }


def _within_heads(order):
    def how(tensor, config):
        heads = tensor.unflatten(0, (-1, config["head_dim"]))
        return heads[:, order(config["head_dim"])].flatten(0, 1)

    return _each(r"\.[qk]_(proj|norm)\.", how)


def _renumbered(word, order):
    """Number i gets what number order[i] had."""

    def slip(weights, config):
        count = config.get("num_experts") or config.get("num_local_experts")
        numbers = order(config["num_hidden_layers"] if word == "layers" else count)
        pattern = rf"(?<=\.{word}\.)\d+"
        return {n: weights[re.sub(pattern, lambda m: str(numbers[int(m[0])]), n)] for n in weights}

    return slip


def _ranks_rotated(weights, config):
    rows = _each(r"\.(q|k|v|gate|up)_proj\.", lambda t, _: t.roll(len(t) // 4, 0))
    columns = _each(r"\.(o|down)_proj\.weight", lambda t, _: t.roll(t.shape[1] // 4, 1))
    return rows(weights, config) | columns(weights, config)


_MLP, _QKV = ("gate", "up"), ("q", "k", "v")

SLIPS = {
    "gate-up-swapped": _together(_MLP, lambda tensors, _: tensors[::-1]),
    "gate-up-interleaved": _regrouped(_MLP, "rows", 1),
    "gate-up-per-rank:2": _regrouped(_MLP, 2, 1),
    "gate-up-per-rank:4": _regrouped(_MLP, 4, 1),
    "gate-up-unsharded:4": _regrouped(_MLP, 1, 4),
    "rope-interleaved": _within_heads(lambda n: [i // 2 + i % 2 * n // 2 for i in range(n)]),
    "rope-deinterleaved": _within_heads(lambda n: [*range(0, n, 2), *range(1, n, 2)]),
    "qkv-grouped": _regrouped(_QKV, "heads", 1),
    "qkv-ungrouped": _regrouped(_QKV, 1, "heads"),
    "qkv-per-rank:2": _regrouped(_QKV, 2, "heads"),
    "k-v-swapped": _together(("k", "v"), lambda tensors, _: tensors[::-1]),
    "transposed@attention_out": _each(r"o_proj\.weight", lambda t, _: t.T.reshape(t.shape)),
    "norms-plus-one": _each(r"norm\.weight", lambda tensor, _: tensor + 1),
    "norms-minus-one": _each(r"norm\.weight", lambda tensor, _: tensor - 1),
    "layers-sorted-as-text": _renumbered("layers", lambda n: sorted(range(n), key=str)),
    "experts-sorted-as-text": _renumbered("experts", lambda n: sorted(range(n), key=str)),
    "layer-order": _renumbered("layers", lambda n: [*range(1, n), 0]),
    "expert-order": _renumbered("experts", lambda n: [*range(3, n), 0, 1, 2]),
    "rank-order": _ranks_rotated,
}


def commit(folder, slip, only=""):
    changes = SLIPS[slip](models.weights(folder), models.config(folder))
    models.edit_weights(folder, {n: t.contiguous() for n, t in changes.items() if only in n})
    return folder
