"""Plain PyTorch in place of Transformer Engine's six base layers, which need a GPU.

They have its parameter names and `_extra_state` entries. Megatron's wrappers around them are the
real ones, and those decide every key and every shard of a checkpoint.
"""

import contextlib
import importlib.machinery
import importlib.metadata
import pickle
import sys
import types

import torch
from torch.nn import functional

from judges.on_cpu import Placeholder, unused_class

WITH_SINKS = "2.12.0"  # a version for `install`: Megatron builds attention sinks from 2.8 on


def _parameter(shape, options):
    return torch.nn.Parameter(torch.zeros(shape, dtype=options.get("params_dtype")))


def _norm_parameter(size, options):
    """Where each rank sees a part of the sequence, Megatron must sum their gradients."""
    parameter = _parameter(size, options)
    parameter.sequence_parallel = options.get("sequence_parallel", False)
    return parameter


def _norm(x, weight, bias, eps, zero_centered):
    gain = weight.float() + zero_centered
    if bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], gain, eps).to(x.dtype)
    return functional.layer_norm(x.float(), x.shape[-1:], gain, bias.float(), eps).to(x.dtype)


class _Module(torch.nn.Module):
    fp8 = fp8_calibration = primary_weights_in_fp8 = False
    fp8_meta = types.MappingProxyType({"fp8_checkpoint": False})

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        if state is not None and state.numel() and pickle.loads(state.numpy().tobytes()):
            raise RuntimeError("FP8 state is beyond this stand-in")

    def init_fp8_metadata(self, num_gemms=1):
        pass


class Linear(_Module):
    def __init__(self, in_features, out_features, bias=True, return_bias=False, **options):
        super().__init__()
        self.parallel_mode, self.tp_group = options.get("parallel_mode"), options.get("tp_group")
        self.tp_size = options.get("tp_size", 1)
        self.in_features = in_features // (self.tp_size if self.parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if self.parallel_mode == "column" else 1)
        self.sequence_parallel = options.get("sequence_parallel", False)
        self.use_bias, self.return_bias = bias, return_bias
        self._make_parameters(options)

    def _make_parameters(self, options):
        self.weight = _parameter((self.out_features, self.in_features), options)
        self.bias = _parameter(self.out_features, options) if self.use_bias else None

    def forward(self, x, **options):
        from megatron.core import tensor_parallel as parallel

        split, group = self.tp_size > 1, self.tp_group
        if self.parallel_mode == "column" and split and self.sequence_parallel:
            x = parallel.gather_from_sequence_parallel_region(x, group=group)
        elif self.parallel_mode == "column" and split:
            x = parallel.copy_to_tensor_model_parallel_region(x, group=group)
        y = functional.linear(x, self.weight)
        if self.parallel_mode == "row" and split and self.sequence_parallel:
            y = parallel.reduce_scatter_to_sequence_parallel_region(y, group=group)
        elif self.parallel_mode == "row" and split:
            y = parallel.reduce_from_tensor_model_parallel_region(y, group=group)
        if self.return_bias:
            return y, self.bias
        return y if self.bias is None else y + self.bias


class LayerNormLinear(Linear):
    def _make_parameters(self, options):
        self.eps, self.zero_centered_gamma = options["eps"], options["zero_centered_gamma"]
        self.layer_norm_weight = _norm_parameter(self.in_features, options)
        has_bias = options["normalization"] != "RMSNorm"
        self.layer_norm_bias = _norm_parameter(self.in_features, options) if has_bias else None
        Linear._make_parameters(self, options)

    def forward(self, x, **options):
        weights = self.layer_norm_weight, self.layer_norm_bias
        return Linear.forward(self, _norm(x, *weights, self.eps, self.zero_centered_gamma))


class GroupedLinear(Linear):
    def _make_parameters(self, options):
        self.num_gemms = options["num_gemms"]
        for expert in range(self.num_gemms):
            weight = _parameter((self.out_features, self.in_features), options)
            setattr(self, f"weight{expert}", weight)
            if self.use_bias:
                setattr(self, f"bias{expert}", _parameter(self.out_features, options))

    def forward(self, x, m_splits, **options):
        biases = [getattr(self, f"bias{e}", None) for e in range(self.num_gemms)]
        outputs = [
            functional.linear(
                part, getattr(self, f"weight{e}"), None if self.return_bias else biases[e]
            )
            for e, part in enumerate(x.split([int(count) for count in m_splits]))
        ]
        return (torch.cat(outputs), biases) if self.return_bias else torch.cat(outputs)


class RMSNorm(_Module):
    def __init__(self, hidden_size=None, eps=1e-5, zero_centered_gamma=False, **options):
        super().__init__()
        size = hidden_size or options["normalized_shape"]
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = _norm_parameter(size, options)
        self.bias = _norm_parameter(size, options) if isinstance(self, LayerNorm) else None

    def forward(self, x):
        return _norm(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)


class LayerNorm(RMSNorm):
    pass


class DotProductAttention(_Module):
    cp_group = cp_global_ranks = None

    def __init__(self, attn_mask_type="causal", softmax_scale=None, window_size=None, **options):
        super().__init__()
        self.mask_type, self.scale, self.window_size = attn_mask_type, softmax_scale, window_size
        self.has_sinks = options.get("softmax_type") == "learnable"
        if self.has_sinks:  # always float32
            heads = options["num_attention_heads"] // options["tp_size"]
            self.softmax_offset = _parameter(heads, {})

    def _allowed(self, queries, keys, mask_type, starts):
        """`starts` divides packed tokens into sequences, which do not see each other."""
        allowed = torch.ones(queries, keys, dtype=torch.bool)
        if "causal" in mask_type:
            allowed = allowed.tril()
        if self.window_size and self.window_size[0] >= 0:
            allowed = allowed.triu(-self.window_size[0])
        if starts is not None:
            sequence = (torch.arange(queries)[:, None] >= starts).sum(1)
            allowed &= sequence[:, None] == sequence
        return allowed

    def forward(self, query, key, value, attention_mask=None, attn_mask_type=None, **options):
        if query.ndim == 3:  # packed, without an axis for the batch
            unpacked = (each.unsqueeze(1) for each in (query, key, value))
            return self._attend(*unpacked, attn_mask_type, options["cu_seqlens_q"]).squeeze(1)
        bias = options.get("core_attention_bias")
        if "arbitrary" in (attn_mask_type or self.mask_type):  # true where a token is hidden
            bias = torch.where(attention_mask, -torch.inf, 0.0 if bias is None else bias)
        return self._attend(query, key, value, attn_mask_type, bias=bias)

    def _attend(self, query, key, value, mask_type, starts=None, bias=None):
        """The tensors are [sequence, batch, head, dimension]."""
        q, k, v = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = (q @ k.mT).float() * (self.scale or q.shape[-1] ** -0.5)
        if bias is not None:
            scores = scores + bias
        allowed = self._allowed(len(query), len(key), mask_type or self.mask_type, starts)
        scores = scores.masked_fill(~allowed, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.has_sinks:  # a sink takes a share of the attention, and has no value
            total = torch.logaddexp(total, self.softmax_offset.view(-1, 1, 1))
        return ((scores - total).exp().to(v.dtype) @ v).permute(2, 0, 1, 3).flatten(2)


def _add_module(suffix, kind=types.ModuleType, **members):
    name = f"transformer_engine{suffix}"
    module = sys.modules[name] = kind(name)
    vars(module).update(members, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def install(version="2.7.0"):
    layers = Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention
    unused = {name: unused_class(name) for name in ("TransformerLayer", "fp8_autocast")}
    _add_module("", __version__=version)
    _add_module(".pytorch", **{layer.__name__: layer for layer in layers}, **unused)
    for suffix in (".common", ".common.recipe"):
        _add_module(suffix, Placeholder)
    for name in (
        *("ops", "distributed", "router", "fp8", "graph", "permutation"),
        *("tensor", "float8_tensor", "tensor.float8_tensor"),
    ):
        _add_module(f".pytorch.{name}", Placeholder)
    sys.modules["transformer_engine.pytorch.ops"].BatchedLinear = None
    no_offload = contextlib.nullcontext(), None
    _add_module(".pytorch.cpu_offload", get_cpu_offload_context=lambda *args, **kwargs: no_offload)
    _add_module(".pytorch.attention", apply_rotary_pos_emb=None)
    _add_module(".pytorch.attention.rope", Placeholder)

    real_version = importlib.metadata.version
    importlib.metadata.version = lambda name: (
        version if name.replace("_", "-") == "transformer-engine" else real_version(name)
    )
