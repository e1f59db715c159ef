"""Plain PyTorch in place of the kernels of FLA and mamba_ssm, which need a GPU.

Each follows its recurrence one token at a time. Tensors are [batch, sequence, ...]. The layers that
call them are Megatron's own.
"""

import importlib

import torch
from torch.nn import functional


def _short_convolution(x, weight, bias):
    """Each channel sees its own last few tokens."""
    reach = weight.shape[-1] - 1
    y = functional.conv1d(x.mT, weight.unsqueeze(1), bias, padding=reach, groups=x.shape[-1])
    return functional.silu(y[..., : x.shape[1]]).mT


def _unit_length(x, eps=1e-6, **options):
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()


def _delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, **options):
    """`g` is the logarithm of the decay, for each head or for each row of its state."""
    if use_qk_l2norm_in_kernel:
        q, k = _unit_length(q), _unit_length(k)
    decays = (g if g.ndim == k.ndim else g.unsqueeze(-1)).exp()
    state, outputs = torch.zeros(()), []
    for query, key, value, decay, rate in zip(
        *(each.unbind(1) for each in (q, k, v, decays, beta)), strict=True
    ):
        state = state * decay.unsqueeze(-1)
        recalled = (key.unsqueeze(-1) * state).sum(-2)
        state = state + key.unsqueeze(-1) * (rate.unsqueeze(-1) * (value - recalled)).unsqueeze(-2)
        outputs.append((query.unsqueeze(-1) * state).sum(-2))
    return (torch.stack(outputs, 1) / k.shape[-1] ** 0.5).to(v.dtype), None


def _kimi_delta_rule(q, k, v, g, beta, A_log, dt_bias, lower_bound=None, **options):  # noqa: N803
    gate = g.reshape(k.shape) + dt_bias.reshape(k.shape[-2:])
    speed = A_log.exp().reshape(-1, 1)
    if lower_bound is None:
        decay = -speed * functional.softplus(gate)
    else:
        decay = lower_bound * torch.sigmoid(speed * gate)
    return _delta_rule(q, k, v, decay, beta, **options)


def _gated_norm(x, gate, weight, bias, activation, eps):
    assert bias is None
    return functional.rms_norm(x, x.shape[-1:], weight, eps) * getattr(functional, activation)(gate)


def _mamba_scan(projected, weight, bias, dt_bias, a, D, headdim, ngroups, **options):  # noqa: N803
    heads, inner = len(a), len(a) * headdim
    gate, mixed, steps = projected.split([inner, len(weight), heads], -1)
    mixed = _short_convolution(mixed, weight, bias)
    x = mixed[..., :inner].unflatten(-1, (heads, headdim))
    into, out_of = (
        each.unflatten(-1, (ngroups, 1, -1)).repeat_interleave(heads // ngroups, -3)
        for each in mixed[..., inner:].chunk(2, -1)
    )
    steps = functional.softplus(steps + dt_bias)[..., None, None]
    state, outputs = torch.zeros(()), []
    for t in range(x.shape[1]):
        kept = (steps[:, t] * a.reshape(-1, 1, 1)).exp()
        state = kept * state + steps[:, t] * x[:, t].unsqueeze(-1) * into[:, t]
        outputs.append((state * out_of[:, t]).sum(-1))
    y = torch.stack(outputs, 1) + D.reshape(heads, -1) * x
    return (y.flatten(2) * functional.silu(gate)).to(projected.dtype)


class _NormOfGroups(torch.nn.Module):
    def __init__(self, size, eps, group_size, dtype=None, **options):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.zeros(size, dtype=dtype))

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group_size))
        return self.weight * functional.rms_norm(groups, [self.group_size], eps=self.eps).flatten(
            -2
        )


def _convolution_and_state(x, weight, bias=None, **options):
    return _short_convolution(x, weight, bias), None


def install():
    """Call once `on_cpu.stand_in_for` has made placeholders of both packages."""
    for path, member in {
        "fla.modules.convolution.causal_conv1d": _convolution_and_state,
        "fla.modules.l2norm.l2norm": _unit_length,
        "fla.modules.fused_norm_gate.rms_norm_gated": _gated_norm,
        "fla.ops.gated_delta_rule.chunk_gated_delta_rule": _delta_rule,
        "fla.ops.kda.chunk_kda": _kimi_delta_rule,
        "mamba_ssm.ops.triton.ssd_combined.mamba_split_conv1d_scan_combined": _mamba_scan,
        "mamba_ssm.ops.triton.layernorm_gated.RMSNorm": _NormOfGroups,
    }.items():
        module, _, name = path.rpartition(".")
        setattr(importlib.import_module(module), name, member)
