"""GELU(sum over height of the min over channels of conv(x)) + bias.

The min, and the sum over a band of rows, run on the convolution's accumulators. A second kernel
adds up the bands.
"""

import math
from collections.abc import Callable

import triton.language as tl

from ..operands import Forward, MinSum, TransposedConv, dense, varies_only_by_channel
from . import tuning
from .arithmetic import INF, min_keeping_nan, minimum_keeping_nan
from .broadcast import add_broadcast
from .conv import layer
from .conv.core import Tile, convolve, locate_outputs
from .hopper import convolutions as hopper
from .launch import Kernel, await_earlier_kernel, cdiv, device_function
from .plan import Buffer, Plan, Planned

_FINISH_COLUMNS = tl.constexpr(32)
_FINISH_BANDS = tl.constexpr(128)


def limitation(operands: MinSum) -> str | None:
    return layer.limitation(operands.conv)


def prepare(operands: MinSum) -> Forward:
    conv, bias = operands.conv, dense(operands.bias.float())
    tuned = tuning.for_device(bias.device)
    sum_minima = (hopper.sum_minima if hopper.takes_min_sum(conv, tuned) else _on_core)(conv, tuned)
    is_usual, zero = varies_only_by_channel(bias), bias.new_zeros(1)

    def describe(plan: Plan) -> None:
        sums = sum_minima(plan)
        batch, bands, band_stride = sums.shape
        out_width = conv.output_size(plan.input.shape[2:])[1]
        added = bias if is_usual else zero
        out = (plan.output if is_usual else plan.scratch)(batch, added.numel(), 1, out_width)
        plan.launch(
            _finish, batch * cdiv(out_width, _FINISH_COLUMNS.value),
            sums, added, out, bands, band_stride, out_width, added.numel(), num_warps=8,
        )  # fmt: skip
        if not is_usual:
            add_broadcast(plan, out, bias)

    return Planned(describe, conv.weight.dtype)


def _on_core(conv: TransposedConv, tuned: tuning.Tuning) -> Callable[[Plan], Buffer]:
    general = layer.Layer(conv, conv.bias.float(), _EPILOGUE, tuned)

    def describe(plan: Plan) -> Buffer:
        out_height, out_width = conv.output_size(plan.input.shape[2:])
        bands = cdiv(out_height, conv.stride[0] * general.band_rows(plan))
        sums = plan.scratch(plan.input.shape[0], bands * conv.stride[0], out_width)
        general.launch(plan, sums)
        return sums

    return describe


@device_function
def _sum_minima(tile: Tile, sums_ptr: tl.tensor, _: tl.tensor, G: tl.constexpr) -> None:
    """Writes (batch, bands and row phases, output columns) sums."""
    band, x, exists = locate_outputs(tile, G, 1)
    rows = tl.cdiv(tile.out_height - tile.out_top, G.stride_h)
    total = tl.zeros(x.shape, tl.float32)
    least = tl.full(x.shape, INF, tl.float32)
    # Flattened, the next turn's loads are in flight during this turn's minima.
    for turn in tl.range(tile.band_rows * G.blocks, flatten=True):
        row, block = turn // G.blocks, turn % G.blocks
        minima = tl.reshape(min_keeping_nan(convolve(tile, row, block, G), 1), total.shape)
        least = minimum_keeping_nan(tl.where(block == 0, INF, least), minima)
        total += tl.where(
            (band * tile.band_rows + row < rows) & (block == G.blocks - 1), least, 0.0
        )
    bands = tl.cdiv(tile.out_height, G.stride_h * tile.band_rows)
    line = (tile.sample * bands + band) * G.stride_h + tile.out_top
    tl.store(sums_ptr + line * tile.out_width + x, total, exists & (band < bands))


_EPILOGUE = layer.Epilogue(_sum_minima, math.inf, reduces_channels=True, stores_pixels=False)


@Kernel
def _finish(
    sums_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    bands: tl.int32, band_stride: tl.int32, out_width: tl.int32, biases: tl.int32,
    STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    tiles = tl.cdiv(out_width, _FINISH_COLUMNS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * _FINISH_COLUMNS + tl.arange(0, _FINISH_COLUMNS)
    mask = column < out_width
    partial = tl.zeros([_FINISH_BANDS, _FINISH_COLUMNS], tl.float32)
    for start in range(0, bands, _FINISH_BANDS):
        band = start + tl.arange(0, _FINISH_BANDS)[:, None]
        offsets = (sample * bands + band) * band_stride + column[None, :]
        partial += tl.load(sums_ptr + offsets, (band < bands) & mask[None, :], 0.0)
    total = tl.sum(partial, 0)
    gelu = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
    for index in range(biases):
        offsets = (sample * biases + index) * out_width + column
        tl.store(out_ptr + offsets, gelu + tl.load(bias_ptr + index), mask)
