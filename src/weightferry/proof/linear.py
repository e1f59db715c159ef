"""A linear layer in float32 whose matrix is a lazy tensor. Nearly all the time of `check` is here.

The matrix is read and widened a few rows at a time, into a buffer that stays in the CPU's cache.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from weightferry.proof.arrays import as_torch
from weightferry.proof.layer_cache import Switched
from weightferry.tensors import DType, Reader, Tensor
from weightferry.tensors.arithmetic import cast

# torch is built without oneDNN for Apple's processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

_ROWS_PER_THREAD = 96  # a multiple of the rows that oneDNN's kernels take at once
_MOST_THREADS = 16  # more threads get no more rows, which bounds the buffer
_LEAST_BLOCK = 1 << 20  # elements; with fewer, the time would go to Python


def linear(inputs: torch.Tensor, matrix: Tensor, reader: Reader) -> torch.Tensor:
    """`inputs @ matrix.T`."""
    return _in_blocks(inputs, cast(matrix, DType.float32), reader)


def approximate_linear(inputs: torch.Tensor, matrix: Tensor, reader: Reader) -> torch.Tensor:
    """`linear` in bfloat16, if the CPU has it and the matrix is stored so.

    On a few tokens, widening the matrix would take as long as the product.
    """
    if not (
        isinstance(matrix, Switched)
        and matrix.current.dtype is DType.bfloat16
        and _HAS_ONEDNN
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return linear(inputs, matrix, reader)
    if (bits := matrix.held((0, 0), matrix.shape)) is None:
        return _in_blocks(inputs.bfloat16(), matrix.current, reader)
    multiply = _multiplier(inputs.bfloat16(), len(bits))
    out = multiply(as_torch(bits, DType.bfloat16)).T.float().contiguous()
    return out.view(*inputs.shape[:-1], len(bits))


def matmul(inputs: torch.Tensor, matrix: Tensor, reader: Reader) -> torch.Tensor:
    """`inputs @ matrix`, for the families that store a matrix as [in, out]."""
    out = inputs.new_zeros(len(inputs), matrix.shape[1])
    # Each block adds to the whole result, which is cheap only if it has as many rows.
    step = max(len(inputs), _rows_at_once(matrix.shape[1]))
    for place, block in _blocks(cast(matrix, DType.float32), step, reader):
        part = inputs[:, place]
        out += _onednn_linear(part, block.T) if _HAS_ONEDNN else part @ block
    return out


def _in_blocks(inputs: torch.Tensor, matrix: Tensor, reader: Reader) -> torch.Tensor:
    """The product is taken in the type that both operands have, and given as float32."""
    rows, columns = matrix.shape
    # NumPy asks for huge pages, which are several times quicker to fill than torch's.
    out = torch.from_numpy(np.empty((*inputs.shape[:-1], rows), np.float32))
    if out.numel():
        step = min(rows, _rows_at_once(columns))
        multiply = _multiplier(inputs, step)
        for place, block in _blocks(matrix, step, reader):
            out.view(-1, rows)[:, place] = multiply(block).T
    return out


def _blocks(matrix: Tensor, step: int, reader: Reader) -> Iterator[tuple[slice, torch.Tensor]]:
    """The rows, `step` at a time. Each block overwrites the one before."""
    rows, columns = matrix.shape
    buffer = np.empty((min(step, rows), columns), matrix.dtype.bits)
    for start in range(0, rows, step):
        block = buffer[: rows - start]
        matrix.fill((start, 0), block, reader)
        yield slice(start, start + step), as_torch(block, matrix.dtype)


def _rows_at_once(columns: int) -> int:
    rows = _ROWS_PER_THREAD * min(torch.get_num_threads(), _MOST_THREADS)
    return rows * max(1, _LEAST_BLOCK // (rows * columns))


def _multiplier(inputs: torch.Tensor, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives `block @ tokens.T` for blocks of about that many rows.

    torch's own product goes to MKL, which runs at half of oneDNN's speed on AMD's processors.
    oneDNN repacks the operand that it takes for the weight. So the tokens play that part: they are
    packed once, and each block is used as it is.
    """
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if not _HAS_ONEDNN:
        return lambda block: block @ tokens.T
    packed = torch.ops.mkldnn._reorder_linear_weight(tokens.contiguous(), rows)
    return lambda block: _onednn_linear(block, packed)


def _onednn_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return out
