"""A forward pass of transformers that stops at each layer, so that its caller can run the layer.

What passes from one layer to the next differs between families: several streams, borrowed keys, an
indexer's choice. So the model's own code hands those on, in a thread that only ever runs while its
caller waits.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch


class LayerCall(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _AbandonedError(Exception):
    """Ends a pass that will get no more answers."""


class PausedPass(threading.Thread):
    """`forward` must call `PausedPass.layer` in the place of each layer."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._forward = forward
        self._to_caller: SimpleQueue[Any] = SimpleQueue()
        self._to_pass: SimpleQueue[Any] = SimpleQueue()

    def begin(self) -> Any:
        """The call of the first layer."""
        self.start()
        return _next_of(self._to_caller)

    def resume(self, output: Any) -> Any:
        """Takes a layer's output, and gives the call of the next or else the result of the pass."""
        self._to_pass.put(output)
        return _next_of(self._to_caller)

    def abandon(self) -> None:
        self._to_pass.put(_AbandonedError())

    @staticmethod
    def layer(*arguments: Any, **keywords: Any) -> Any:
        current = threading.current_thread()
        assert isinstance(current, PausedPass)
        current._to_caller.put(LayerCall(arguments, keywords))
        return _next_of(current._to_pass)

    def run(self) -> None:
        try:
            with torch.inference_mode():
                self._to_caller.put(self._forward())
        except Exception as error:
            self._to_caller.put(error)


def _next_of(queue: SimpleQueue[Any]) -> Any:
    if isinstance(item := queue.get(), Exception):
        raise item
    return item
