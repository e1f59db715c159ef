"""Stand-ins for a torch module's parameters, which read their values a block at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from weightferry.errors import RefusedError
from weightferry.proof.arrays import as_torch
from weightferry.proof.in_memory_names import as_in_memory
from weightferry.proof.linear import approximate_linear, linear, matmul
from weightferry.tensors import Reader, Tensor
from weightferry.tensors.dtypes import FLOATS


class Streamed:
    """A matrix, or a stack of experts' matrices, that torch's functions see as float32."""

    dtype, device, requires_grad = torch.float32, torch.device("cpu"), False

    def __init__(self, tensor: Tensor, reader: Reader, approximate: bool = False) -> None:
        self._tensor, self._reader = tensor, reader
        self._linear = approximate_linear if approximate else linear
        self.shape = torch.Size(tensor.shape)

    def whole(self) -> torch.Tensor:
        values = as_torch(self._tensor.read(self._reader), self._tensor.dtype)
        return values.float() if values.is_floating_point() else values

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int) and not (torch.is_tensor(index) and index.numel() == 1):
            return self.whole()[index]
        row = self._tensor.narrow(0, int(index), 1).reshape(self._tensor.shape[1:])
        streamed = Streamed(row, self._reader)
        return streamed if len(row.shape) > 1 else streamed.whole()

    def __getattr__(self, name: str) -> Any:
        """Any other method is that of the whole tensor. Models call those on small weights."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.whole(), name)

    def to(self, *where: Any, **how: Any) -> "Streamed":
        return self

    float = type = to

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        match arguments:
            case (inputs, Streamed() as weight, *rest) if function is functional.linear:
                out = weight._linear(inputs, weight._tensor, weight._reader)
                bias = rest[0] if rest else (keywords or {}).get("bias")
                return out if bias is None else out + bias
            case (ids, Streamed() as table, *_) if function is functional.embedding:
                distinct, places = ids.unique(return_inverse=True)
                return torch.stack([table[row] for row in distinct])[places]
            case (inputs, Streamed() as experts) if function is torch.bmm:
                pairs = zip(inputs, experts._tensor.unstack(), strict=True)
                return torch.stack([matmul(rows, one, experts._reader) for rows, one in pairs])
            case (bias, inputs, Streamed() as weight) if function is torch.addmm and not keywords:
                return bias + matmul(inputs, weight._tensor, weight._reader)
            case (inputs, Streamed() as weight) if function is torch.Tensor.matmul:
                if inputs.ndim == len(weight.shape) == 2 and len(inputs):
                    return matmul(inputs, weight._tensor, weight._reader)
        arguments, keywords = tree_map_only(Streamed, Streamed.whole, (arguments, keywords or {}))
        return function(*arguments, **keywords or {})


def empty_model(model_class: Any, config: Any, without: Iterable[str]) -> Any:
    """The model without memory for its weights, but with its computed buffers, such as RoPE's.

    `without` has the prefixes of towers that the class builds even for a language model.
    """
    with torch.device("meta"):
        model = model_class._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    for prefix in without:
        delattr(model.base_model, prefix.removesuffix("."))
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.empty_like(buffer, device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
    return model.eval()


class Parameter:
    """A parameter of an empty model, and the lazy tensor that gives its values."""

    def __init__(self, module: torch.nn.Module, attribute: str, tensor: Tensor) -> None:
        self._module, self._attribute, self._tensor = module, attribute, tensor

    def assign(self, reader: Reader, approximate: bool) -> None:
        streamed = Streamed(self._tensor, reader, approximate)
        # An entry in __dict__ hides the parameter, and need not be one.
        is_large = len(streamed.shape) > 1 and self._tensor.dtype in FLOATS
        vars(self._module)[self._attribute] = streamed if is_large else streamed.whole()


def parameters(model: Any, in_files: Mapping[str, Tensor]) -> dict[str, Parameter]:
    """The parameters by their names in memory. `in_files` has the names in a checkpoint."""
    tensors = as_in_memory(model, in_files)
    entries = model.state_dict(keep_vars=True)
    # Tied parameters are one object under two names.
    stored = {id(entry): tensors[name] for name, entry in entries.items() if name in tensors}
    found = {}
    for name, entry in entries.items():
        tensor = tensors.get(name) or stored.get(id(entry))
        if tensor is None or tensor.shape != entry.shape:
            raise RefusedError(
                f"This release of transformers holds {name} in a way that check does not know. "
                "Use weightferry.load_transformers, which needs memory for the whole model."
            )
        owner, _, attribute = name.rpartition(".")
        found[name] = Parameter(model.get_submodule(owner), attribute, tensor)
    return found
