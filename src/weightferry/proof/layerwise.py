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
from weightferry.proof.passes import Pass
from weightferry.proof.paused_pass import PausedPass
from weightferry.proof.undoings import Mender
from weightferry.tensors import Reader, Shape, Tensor
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits
from weightferry.units import GIB

# Room for a layer or the head of a 70B model. What is beyond it is read again for each variant.
MOST_HELD = 3 * GIB
_EMBEDDING = Weight("embedding")
_TOKENS_AT_ONCE = 256  # through the head: their logits take 4 bytes for each row of it


class _Store:
    """The weights of the current layer, in memory."""

    def __init__(self, reading: Pass) -> None:
        self._reading = reading
        self._held: dict[Tensor, Bits] = {}
        self._room = 0

    def clear(self, room: int) -> None:
        self._held.clear()
        self._room = room

    def get(self, tensor: Tensor) -> Bits | None:
        if tensor not in self._held and tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._held[tensor] = self._reading.read(tensor)
        return self._held.get(tensor)


class _Kept(Tensor):
    """Reads through the store."""

    __slots__ = ("_base", "_store")

    def __init__(self, base: Tensor, store: _Store) -> None:
        super().__init__(base.shape, base.dtype)
        self._base, self._store = base, store

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        if (bits := self._store.get(self._base)) is None:
            self._base.fill(start, out, reader)
        else:
            copy(
                bits[tuple(slice(at, at + n) for at, n in zip(start, out.shape, strict=True))], out
            )


class _Switched(Tensor):
    """A weight as the current variant has it. The views that make the HF tensors are built once."""

    __slots__ = ("current",)

    def __init__(self, current: Tensor) -> None:
        super().__init__(current.shape, current.dtype)
        self.current = current

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self.current.fill(start, out, reader)


class Variant(NamedTuple):
    mend: Mender  # of `Runner.model`
    tokens: int  # how many of the text's first tokens it is run on


class TokenLosses(NamedTuple):
    of_model: NDArray[np.float64]  # with a softmax over the true vocabulary
    with_padding: NDArray[np.float64]  # with one over every row of the head


class Runner:
    def __init__(self, model: Model, reading: Pass) -> None:
        self._store, self._reader = _Store(reading), reading.reader
        kept: dict[Weight, Tensor] = {w: _Kept(t, self._store) for w, t in model.weights.items()}
        if not model.architecture.tie_word_embeddings:  # only a few of its rows are needed
            kept[_EMBEDDING] = model.weights[_EMBEDDING]
        self.model = replace(model, weights=kept)
        switches = {weight: _Switched(tensor) for weight, tensor in self.model.weights.items()}
        self.switched = replace(model, weights=dict(switches))
        self._switches: dict[int | None, dict[Weight, _Switched]] = defaultdict(dict)
        for weight, switch in switches.items():
            self._switches[weight.layer][weight] = switch

    @torch.inference_mode()
    def losses(
        self,
        skeleton: Any,
        tensors: dict[str, Tensor],
        ids: Sequence[int],
        variants: Sequence[Variant],
        vocab_size: int,
        progress: Callable[[int, int], None],
    ) -> list[TokenLosses]:
        """For each variant, the loss at each token.

        `tensors` are views of `switched`. The rows of the head beyond `vocab_size` are padding.
        """
        decoder, layers, path = _decoder_of(skeleton)
        sockets = defaultdict(list)
        for name, socket in streamed.sockets(skeleton, tensors).items():
            if name.startswith(path):
                sockets[int(name.removeprefix(path).partition(".")[0])].append(socket)
            else:
                sockets[-1].append(socket)

        def switch(layer: int | None, variant: Variant) -> None:
            for weight, switched in self._switches[layer].items():
                switched.current = variant.mend(weight) or self.model.weights[weight]
            for socket in sockets[-1 if layer is None else layer]:
                socket.plug(self._reader)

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
            switch(None, Variant(lambda weight: None, 0))
            for each in passes:
                cleanup.callback(each.abandon)
            # For each variant, the call of its next layer, and in the end the last layer's output.
            steps = [each.begin() for each in passes]
            for number, layer in enumerate(layers):
                progress(number, len(layers) + 1)
                self._store.clear(MOST_HELD)
                for index, variant in enumerate(variants):
                    switch(number, variant)
                    arguments, keywords = steps[index]
                    steps[index] = type(layer).forward(layer, *arguments, **keywords)
                    if layer is not layers[-1]:
                        steps[index] = passes[index].resume(steps[index])

            self._store.clear(MOST_HELD)
            for variant, each, last in zip(variants, passes, steps, strict=True):
                switch(None, variant)
                seen = text[:, : variant.tokens]
                found.append(_token_losses(skeleton, each.resume(last), seen, vocab_size))
        progress(len(layers) + 1, len(layers) + 1)
        return found


def _decoder_of(skeleton: Any) -> tuple[Any, Any, str]:
    """The module that holds the layers, the list of them, and the start of their tensors' names."""
    path, layers = next(
        (name, module)
        for name, module in skeleton.named_modules()
        if name.rpartition(".")[2] in ("layers", "h")  # the second is GPT-2's
    )
    return skeleton.get_submodule(path.rpartition(".")[0]), layers, f"{path}."


def _token_losses(skeleton: Any, decoded: Any, ids: torch.Tensor, vocab_size: int) -> TokenLosses:
    """Runs the model with `decoded` in the place of its decoder: the head, and any cap."""
    state = decoded.last_hidden_state
    _decoder_of(skeleton)[0].forward = lambda *_, **__: decoded
    own, padded = [], []
    loss = partial(torch.nn.functional.cross_entropy, reduction="none")
    for start in range(0, ids.shape[1] - 1, _TOKENS_AT_ONCE):
        targets = ids[:, start + 1 : start + 1 + _TOKENS_AT_ONCE]
        decoded.last_hidden_state = state[:, start : start + targets.shape[1]]
        logits = skeleton(input_ids=torch.zeros_like(targets), use_cache=False).logits
        own.append(loss(logits[0, :, :vocab_size], targets[0]))
        padded.append(loss(logits[0], targets[0]))
    return TokenLosses(torch.cat(own).double().numpy(), torch.cat(padded).double().numpy())
