"""Scale each row of a matrix by a power of two, and split it as high + low / 2^11 in float16."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..launch import device_function
from ..weights import weight_scale

LOW_SCALE = tl.constexpr(2048.0)
PADDING = 256  # a multiple of every BLOCK_N and BLOCK_K
# A truncation is a share of the sum so far, so a product counts once for each that follows it, and
# for the others that the tensor core adds with it.
ADDED_AT_ONCE = tl.constexpr(16)


class Weights(NamedTuple):
    halves: Tensor  # (features, 2, K), both padded
    unscale: Tensor
    sums: Tensor  # of each scaled row
    norms: Tensor  # (3, features) in float64, like `Centred.norms` but not scaled


def split_weights(weight: Tensor) -> Weights:
    padding = (0, -weight.shape[1] % PADDING, 0, -len(weight) % PADDING)
    scale = weight_scale(weight := torch.nn.functional.pad(weight, padding), dim=1)
    halves = weight.new_empty((len(weight), 2, weight.shape[1]), dtype=torch.float16)
    halves[:, 0] = (weight := weight * scale)
    sums = weight.sum(1, dtype=torch.float64).float()
    rest = weight.sub_(halves[:, 0])
    halves[:, 1] = rest * LOW_SCALE.value
    following = torch.arange(rest.shape[1], 0, -1, device=rest.device) + ADDED_AT_ONCE.value
    high = halves[:, 0].float()
    norms = torch.stack(
        [high.norm(dim=1), rest.norm(dim=1), high.mul_(following.sqrt()).norm(dim=1)]
    )
    return Weights(halves, 1 / scale[:, 0], sums, norms.double() / scale[:, 0])


@device_function
def split(scaled: tl.tensor) -> tl.tuple:
    high = scaled.to(tl.float16)
    return high, ((scaled - high.to(tl.float32)) * LOW_SCALE).to(tl.float16)
