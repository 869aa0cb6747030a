"""The input's rows, in the form that the whole products read."""

from typing import NamedTuple

import torch
import triton.language as tl

from ..arithmetic import finite_magnitude, invert_power_of_two, scale_into_binade
from ..launch import Kernel, cdiv, device_function, power_of_two_from
from ..plan import Buffer, Plan
from .halves import split

NO_MINIMUM = tl.constexpr(0x7F800000)  # +Inf
_LONGEST_STEP = 8192
_VECTOR = 8  # values of a half type in one 16-byte load


class Rows(NamedTuple):
    # Float32 as its (rows, 2, padded) halves. A half type is the input itself, or a padded copy.
    values: Buffer
    unscale: Buffer
    minima: Buffer  # where the products gather each row's result


def empty_rows(plan: Plan, padded: int) -> Rows:
    values, (count, columns) = plan.input, plan.input.shape
    if values.dtype == torch.float32:
        values = plan.scratch(count, 2, padded, dtype=torch.float16)
    elif columns % _VECTOR:
        values = plan.scratch(count, 1, padded, dtype=values.dtype)
    return Rows(values, plan.scratch(count), plan.scratch(count, dtype=torch.int32))


def pack_rows(plan: Plan, padded: int) -> Rows:
    rows, (count, columns) = empty_rows(plan, padded), plan.input.shape
    parts = 0 if rows.values is plan.input else rows.values.shape[1]
    block = min(power_of_two_from(padded), _LONGEST_STEP)
    plan.launch(
        _pack_rows, count, plan.input, *rows, COLUMNS=columns, PADDED=padded, PARTS=parts,
        BLOCK=block, num_warps=cdiv(block, 512) if parts else 1,
    )  # fmt: skip
    return rows


@Kernel
def _pack_rows(
    x_ptr: tl.tensor, values_ptr: tl.tensor, unscale_ptr: tl.tensor, minima_ptr: tl.tensor,
    COLUMNS: tl.constexpr, PADDED: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if PARTS == 2:
        peaks = tl.zeros([BLOCK], tl.float32)
        for start in range(0, COLUMNS, BLOCK):
            values = tl.load(x_ptr + row * COLUMNS + start + index, start + index < COLUMNS, 0.0)
            peaks = tl.maximum(peaks, finite_magnitude(values))
        scale = scale_into_binade(tl.max(peaks), 14)
        tl.store(unscale_ptr + row, invert_power_of_two(scale))
        split_row(x_ptr, values_ptr, row, scale, COLUMNS, PADDED, BLOCK)
    elif PARTS == 1:
        for start in range(0, PADDED, BLOCK):
            column = start + index
            values = tl.load(x_ptr + row * COLUMNS + column, column < COLUMNS, 0.0)
            tl.store(values_ptr + row * PADDED + column, values, column < PADDED)
    tl.store(minima_ptr + row, NO_MINIMUM)


@device_function
def split_row(
    x_ptr: tl.tensor, halves_ptr: tl.tensor, row: tl.tensor, scale: tl.tensor,
    COLUMNS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for start in range(0, PADDED, BLOCK):
        column = start + tl.arange(0, BLOCK)
        high, low = split(tl.load(x_ptr + row * COLUMNS + column, column < COLUMNS, 0.0) * scale)
        tl.store(halves_ptr + 2 * row * PADDED + column, high, column < PADDED)
        tl.store(halves_ptr + (2 * row + 1) * PADDED + column, low, column < PADDED)
