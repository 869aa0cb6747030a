"""Scale and pad weights, once, for the kernels that multiply in float16."""

import torch
from torch import Tensor


def weight_scale(weight: Tensor, dim: int | None = None) -> Tensor:
    """The power of two that takes the largest finite weight, along `dim`, into [2^14, 2^15)."""
    magnitude = weight.abs().nan_to_num_(0.0, 0.0)
    peak = magnitude.max() if dim is None else magnitude.amax(dim, keepdim=True)
    shift = (15 - torch.frexp(peak).exponent).clamp(-126, 126)
    return ((shift + 127) << 23).view(torch.float32)


def pack_weight(weight: Tensor, in_channels: int, out_channels: int) -> tuple[Tensor, float]:
    """Scale (in, out, kh, kw) and pad it to (kh, kw, in_channels, out_channels) in float16.

    Also returns the factor that undoes the scale.
    """
    scale = weight_scale(weight := weight.float())
    packed = weight.new_zeros((*weight.shape[2:], in_channels, out_channels), dtype=torch.float16)
    packed[:, :, : weight.shape[0], : weight.shape[1]] = (weight * scale).permute(2, 3, 0, 1)
    return packed, 1 / scale.item()


def pad_channels(values: Tensor, channels: int, fill: float) -> Tensor:
    return torch.cat([values, values.new_full((channels - len(values),), fill)])
