"""The rows as the screen multiplies them, in float16: (the scaled row - its mean) / 2.

The screen's error grows with a row's norm, to which a common offset would add and tell nothing.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from ..arithmetic import finite_magnitude, invert_power_of_two, scale_into_binade
from ..launch import Kernel, cdiv, power_of_two_from
from ..plan import Buffer, Plan
from .halves import ADDED_AT_ONCE
from .rows import NO_MINIMUM, Rows


class Centred(NamedTuple):
    values: Buffer
    means: Buffer
    # (rows, 3): of `values`, of what their rounding lost, and weighted for truncation.
    norms: Buffer


def centre_rows(plan: Plan, x: Rows) -> Centred:
    """Also fills in `x`, all but its values."""
    (count, columns), padded = plan.input.shape, x.values.shape[-1]
    values = plan.scratch(count, padded, dtype=torch.float16)
    centred = Centred(values, plan.scratch(count), plan.scratch(count, 3))
    block = power_of_two_from(padded)
    plan.launch(
        _centre_rows, count, plan.input, x.unscale, x.minima, *centred,
        COLUMNS=columns, PADDED=padded, BLOCK=block, num_warps=min(16, cdiv(block, 1024)),
    )  # fmt: skip
    return centred


@Kernel
def _centre_rows(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, minima_ptr: tl.tensor,
    centred_ptr: tl.tensor, means_ptr: tl.tensor, norms_ptr: tl.tensor,
    COLUMNS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    values = tl.load(x_ptr + row * COLUMNS + column, column < COLUMNS, 0.0)
    scale = scale_into_binade(tl.max(finite_magnitude(values)), 14)
    values *= scale
    tl.store(unscale_ptr + row, invert_power_of_two(scale))

    mean = tl.sum(values) / COLUMNS
    values = tl.where(column < COLUMNS, (values - mean) * 0.5, 0.0)
    tl.store(centred_ptr + row * PADDED + column, values.to(tl.float16), column < PADDED)
    tl.store(means_ptr + row, mean)
    kept = values.to(tl.float16).to(tl.float32)
    rest = values - kept
    following = (-column + PADDED + ADDED_AT_ONCE).to(tl.float32)
    tl.store(norms_ptr + 3 * row, tl.sqrt(tl.sum(kept * kept)))
    tl.store(norms_ptr + 3 * row + 1, tl.sqrt(tl.sum(rest * rest)))
    tl.store(norms_ptr + 3 * row + 2, tl.sqrt(tl.sum(kept * kept * following)))
    tl.store(minima_ptr + row, NO_MINIMUM)
