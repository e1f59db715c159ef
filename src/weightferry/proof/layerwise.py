"""Runs several variants of a model on transformers' own code, in one pass over its weights.

All variants go through one layer before any goes through the next, so a layer is read once and
is the only one in memory.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from weightferry.model import Model, Weight
from weightferry.proof import streamed
from weightferry.proof.layer_cache import Cached, LayerCache, Switched
from weightferry.proof.passes import Pass
from weightferry.proof.paused_pass import PausedPass
from weightferry.proof.undoings import Mender
from weightferry.tensors import Tensor

_TOKENS_AT_ONCE = 512  # through the head: their logits take 4 bytes for each row of it


def unchanged(weight: Weight) -> None:
    """The mender that leaves the model as it is."""


class Variant(NamedTuple):
    """The model as it is, or with one slip undone."""

    mend: Mender  # of `Runner.model`
    tokens: int  # how many of the text's first tokens it is run on
    approximate: bool = False  # whether products may be taken in bfloat16


class TokenLosses(NamedTuple):
    """The loss at each token of the text."""

    of_model: NDArray[np.float64]  # with a softmax over the true vocabulary
    with_padding: NDArray[np.float64]  # with one over every row of the head


class Runner:
    """Slips are undone on `model`. `switched` has the weights of whichever variant is running."""

    def __init__(self, model: Model, reading: Pass) -> None:
        self._reader = reading.reader
        self._cache = LayerCache(reading, sum(tensor.nbytes for tensor in model.weights.values()))
        cached = {weight: Cached(tensor, self._cache) for weight, tensor in model.weights.items()}
        self.model = replace(model, weights=dict(cached))
        switches = {weight: Switched(tensor) for weight, tensor in self.model.weights.items()}
        self.switched = replace(model, weights=dict(switches))
        self._switches: dict[int | None, dict[Weight, Switched]] = defaultdict(dict)
        for weight, switch in switches.items():
            self._switches[weight.layer][weight] = switch

    @torch.inference_mode()
    def losses(
        self,
        network: Any,
        tensors: dict[str, Tensor],
        ids: Sequence[int],
        variants: Sequence[Variant],
        vocab_size: int,
        progress: Callable[[int, int], None],
    ) -> list[TokenLosses]:
        """For each variant, the loss at each token.

        `tensors` are views of `switched`. The rows of the head beyond `vocab_size` are padding.
        """
        decoder, layers, path = _decoder_of(network)
        parameters = defaultdict(list)
        for name, parameter in streamed.parameters(network, tensors).items():
            if name.startswith(path):
                parameters[int(name.removeprefix(path).partition(".")[0])].append(parameter)
            else:
                parameters[-1].append(parameter)

        def switch(layer: int | None, variant: Variant) -> None:
            for weight, switched in self._switches[layer].items():
                switched.current = variant.mend(weight) or self.model.weights[weight]
            for parameter in parameters[-1 if layer is None else layer]:
                parameter.assign(self._reader, variant.approximate)

        text, found = torch.tensor([ids]), []
        for layer in layers:
            layer.forward = PausedPass.layer
        passes = [
            PausedPass(
                partial(decoder.forward, input_ids=text[:, : variant.tokens], use_cache=False)
            )
            for variant in variants
        ]
        with ExitStack() as cleanup:
            self._cache.clear(hold=False)  # only a few rows of the embedding are needed
            switch(None, Variant(unchanged, 0))
            for each in passes:
                cleanup.callback(each.abandon)
            # For each variant, the call of its next layer, and in the end the last layer's output.
            steps = [each.begin() for each in passes]
            for number, layer in enumerate(layers):
                progress(number, len(layers) + 1)
                self._cache.clear()
                for index, variant in enumerate(variants):
                    switch(number, variant)
                    arguments, keywords = steps[index]
                    steps[index] = type(layer).forward(layer, *arguments, **keywords)
                    if layer is not layers[-1]:
                        steps[index] = passes[index].resume(steps[index])

            self._cache.clear()
            for variant, each, last in zip(variants, passes, steps, strict=True):
                switch(None, variant)
                seen = text[:, : variant.tokens]
                found.append(_token_losses(network, each.resume(last), seen, vocab_size))
        progress(len(layers) + 1, len(layers) + 1)
        return found


def _decoder_of(network: Any) -> tuple[Any, Any, str]:
    """The module that holds the layers, the list of them, and the start of their tensors' names."""
    path, layers = next(
        (name, module)
        for name, module in network.named_modules()
        if name.rpartition(".")[2] in ("layers", "h")  # the second is GPT-2's
    )
    return network.get_submodule(path.rpartition(".")[0]), layers, f"{path}."


def _token_losses(network: Any, decoded: Any, ids: torch.Tensor, vocab_size: int) -> TokenLosses:
    """Runs the model with `decoded` in the place of its decoder: the head, and any cap."""
    state = decoded.last_hidden_state
    _decoder_of(network)[0].forward = lambda *_, **__: decoded
    own, padded = [], []
    loss = partial(torch.nn.functional.cross_entropy, reduction="none")
    for start in range(0, ids.shape[1] - 1, _TOKENS_AT_ONCE):
        targets = ids[:, start + 1 : start + 1 + _TOKENS_AT_ONCE]
        decoded.last_hidden_state = state[:, start : start + targets.shape[1]]
        logits = network(input_ids=torch.zeros_like(targets), use_cache=False).logits
        own.append(loss(logits[0, :, :vocab_size], targets[0]))
        padded.append(loss(logits[0], targets[0]) if logits.shape[2] > vocab_size else own[-1])
    return TokenLosses(torch.cat(own).double().numpy(), torch.cat(padded).double().numpy())
