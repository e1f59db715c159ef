"""The reference arithmetic of FP8 releases, in torch."""

import torch


def spread(scales, block, shape):
    for axis, side in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scales


def dequantised(codes, scales, block):
    return codes.float() * spread(scales.float(), block, codes.shape)


def quantised(values, block, scale_dtype=torch.float32):
    values = values.float()
    peaks = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
    scales = torch.where(peaks > 0, peaks / 448, 1).to(scale_dtype)
    codes = (values / spread(scales.float(), block, values.shape)).clamp(-448, 448)
    return codes.to(torch.float8_e4m3fn), scales
