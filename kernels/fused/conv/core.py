"""The kernel, and the three functions that an epilogue is written with.

The kernel finds its program's tile and hands it to the epilogue, which asks `convolve` for each row
and block of channels that it needs. `G` is a `Geometry`.
"""

from typing import NamedTuple

import triton.language as tl

from ..arithmetic import multiply
from ..launch import Kernel, await_earlier_kernel, device_function


class Tile(NamedTuple):
    """`block_m` walkers of one phase. A walker is one column of cells in one band of rows."""

    sample: tl.tensor
    first_walker: tl.tensor
    first_block: tl.tensor
    band_rows: tl.tensor
    cells_w: tl.tensor
    # The input pixel of the first cell's first tap, and the output pixel of that cell.
    top: tl.tensor
    left: tl.tensor
    out_top: tl.tensor
    out_left: tl.tensor
    taps_h: tl.tensor
    taps_w: tl.tensor
    height: tl.tensor
    width: tl.tensor
    out_height: tl.tensor
    out_width: tl.tensor
    image_ptr: tl.tensor
    weight_ptr: tl.tensor
    shift_ptr: tl.tensor
    unscale: tl.tensor


@Kernel
def _transposed_convolution(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, weight_ptr: tl.tensor, shift_ptr: tl.tensor,
    out_ptr: tl.tensor, unscale: tl.float32, multiplier: tl.float32,
    height: tl.int32, width: tl.int32, out_height: tl.int32, out_width: tl.int32,
    cells_w: tl.int32, band_rows: tl.int32, tiles: tl.int32,
    G: tl.constexpr, EPILOGUE: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    # The roles of a tile run together: they read the same pixels, and fill the same sectors.
    role, index = tl.program_id(0) % G.roles, tl.program_id(0) // G.roles
    phase, first_block = (
        role % (G.stride_h * G.column_groups),
        role // G.stride_h // G.column_groups,
    )
    py, px = phase // G.column_groups, phase % G.column_groups
    top = (G.padding_h + G.stride_h - 1 - py) // G.stride_h
    left = (G.padding_w + G.column_groups - 1 - px) // G.stride_w
    sample = (index // tiles).to(tl.int64)
    if G.scaled:
        unscale *= tl.load(unscale_ptr + sample)
    tile = Tile(
        sample, index % tiles * G.block_m, first_block, band_rows, cells_w,
        top, left, G.stride_h * top + py - G.padding_h, G.stride_w * left + px - G.padding_w,
        (G.kernel_h + G.stride_h - 1 - py) // G.stride_h,
        (G.kernel_w + G.stride_w - 1 - px) // G.stride_w,
        height, width, out_height, out_width,
        x_ptr + sample * height * width * G.channels,
        weight_ptr + phase * (G.blocks * G.steps * G.block_n * G.block_k), shift_ptr, unscale,
    )  # fmt: skip
    EPILOGUE(tile, out_ptr, multiplier, G)


@device_function
def convolve(tile: Tile, row: tl.tensor, block: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """(walkers, channels, columns) outputs in one row of the bands, with each channel's shift.

    The sum runs over (column of taps, from the last; row of taps; channel) as one flat axis, so a
    step may hold several taps, or a part of one.
    """
    BLOCK_M: tl.constexpr = G.block_m
    BLOCK_N: tl.constexpr = G.block_n
    walker = tile.first_walker + tl.arange(0, BLOCK_M)
    y = (tile.top + walker // tile.cells_w * tile.band_rows + row)[:, None]
    x = (tile.left + walker % tile.cells_w - tile.taps_w + 1)[:, None]
    pixel_ptrs = tile.image_ptr + (y.to(tl.int64) * tile.width + x) * G.channels
    k, n = tl.arange(0, G.block_k), tl.arange(0, BLOCK_N)
    weight_ptrs = (
        tile.weight_ptr + (block * G.steps * BLOCK_N + n[None, :]) * G.block_k + k[:, None]
    )

    column_length = tile.taps_h * G.channels
    # A ragged column has steps of its own, so that the phases that lack it can start over.
    ragged_steps = tl.cdiv(column_length, G.block_k) if G.ragged else 0
    length = (tile.taps_w - 1) * column_length if G.ragged else tile.taps_w * column_length
    taps_h = tl.maximum(tile.taps_h, 1)  # a pipeline divides by it even if there is no step
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(ragged_steps + tl.cdiv(length, G.block_k)):
        place = tl.where(step < ragged_steps, step, step - ragged_steps)
        if G.channels % G.block_k == 0:  # one tap, which spares each thread its divisions
            tap = place // (G.channels // G.block_k)
            channel = (place * G.block_k - tap * G.channels) + k[None, :]
        else:
            index = place * G.block_k + k[None, :]
            tap, channel = index // G.channels, index % G.channels
        dx, dy = tap // taps_h, tap % taps_h
        taps_w = tile.taps_w
        if G.ragged:
            dx += tl.where(step < ragged_steps, 0, 1)
            taps_w = tl.where(step < ragged_steps, 1, taps_w)
        inside = _is_below(y - dy, tile.height) & _is_below(x + dx, tile.width) & (dx < taps_w)
        offsets = (dx - dy.to(tl.int64) * tile.width) * G.channels + channel
        if G.in_place:
            pixels = _load_in_place(tile, place * G.block_k + k, G)
        else:
            pixels = tl.load(pixel_ptrs + offsets, inside, 0.0)
        acc = multiply(pixels, tl.load(weight_ptrs + step * (BLOCK_N * G.block_k)), acc)
        if G.ragged and G.kernel_w > G.stride_w and step == ragged_steps - 1:
            acc = _clear_short_phases(acc, G)
    if G.ragged and G.kernel_w < G.stride_w:  # there are no other steps
        acc = _clear_short_phases(acc, G)

    if G.scaled:
        acc *= tile.unscale
    shift = tl.load(tile.shift_ptr + block * G.block_c + n // G.columns)
    return tl.reshape(acc + shift[None, :], G.block_m, G.block_c, G.columns)


@device_function
def _load_in_place(tile: Tile, channel: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """From the (C, H, W) input, where the walkers are the pixels, in order."""
    plane = (tile.height * tile.width).to(tl.uint32).to(tl.int64)
    pixel = (tile.first_walker + tl.arange(0, G.block_m))[:, None]
    channel = channel.to(tl.uint32).to(tl.int64)[None, :]
    exists = (pixel < plane) & ((channel < G.channels) | (G.channels % G.block_k == 0))
    return tl.load(tile.image_ptr + pixel + channel * plane, exists, 0.0)


@device_function
def _clear_short_phases(acc: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Those that lack the ragged column. Their weights there are zero, but 0 * NaN is not."""
    phase = tl.arange(0, G.block_n)[None, :] % G.columns
    return tl.where(phase < G.kernel_w % G.stride_w, acc, 0.0)


@device_function
def locate_outputs(tile: Tile, G: tl.constexpr, EVERY: tl.constexpr) -> tl.tuple:
    """For every so many (walker, column), flat: its band, its output column, and if that exists."""
    index = tl.arange(0, G.block_m * G.columns // EVERY) * EVERY
    walker, phase = tile.first_walker + index // G.columns, index % G.columns
    x = tile.out_left + walker % tile.cells_w * G.stride_w + phase
    return walker // tile.cells_w, x, _is_below(x, tile.out_width) & (phase < G.stride_w)


@device_function
def store_pixels(
    tile: Tile, out_ptr: tl.tensor, block: tl.tensor, values: tl.tensor, G: tl.constexpr
) -> None:
    """Put values shaped like those of `convolve` in their places in an (N, C, H, W) output."""
    if G.block_m * G.block_n > 128 * 128 and values.shape[1] > G.block_c // 4:
        # In quarters, or the addresses of the widest tile would spill registers.
        halves = tl.reshape(values, [G.block_m, 2, values.shape[1] // 2, G.columns])
        lower, upper = tl.split(tl.permute(halves, [0, 2, 3, 1]))
        store_pixels(tile, out_ptr, 2 * block, lower, G)
        store_pixels(tile, out_ptr, 2 * block + 1, upper, G)
    else:
        _store_channels(tile, out_ptr, block, values, G)


@device_function
def _store_channels(
    tile: Tile, out_ptr: tl.tensor, block: tl.tensor, values: tl.tensor, G: tl.constexpr
) -> None:
    """`block` counts in as many channels as `values` has."""
    plane = (tile.out_height * tile.out_width).to(tl.uint32).to(tl.int64)
    out_ptr += tile.sample * G.out_channels * plane
    if G.stride_h * G.stride_w == 1:  # the walkers are the output's pixels, in order
        if plane % 4 == 0:
            first = tile.first_walker + tl.arange(0, G.block_m // 4) * 4
            _store_runs(out_ptr, plane, block, first, first < plane, values, G)
        else:
            pixel = tile.first_walker + tl.arange(0, G.block_m)
            _store_runs(out_ptr, plane, block, pixel, pixel < plane, values, G)
    else:
        row, x, exists = locate_outputs(tile, G, G.stored_together)
        y = tile.out_top + row * G.stride_h
        pixel, exists = y * tile.out_width + x, exists & (y < tile.out_height)
        _store_runs(out_ptr, plane, block, pixel, exists, values, G)


@device_function
def _store_runs(
    out_ptr: tl.tensor, plane: tl.tensor, block: tl.tensor, first: tl.tensor, exists: tl.tensor,
    values: tl.tensor, G: tl.constexpr,
) -> None:  # fmt: skip
    """`first` has the first pixel of each run of neighbours, which is aligned to the run's size."""
    RUN: tl.constexpr = G.block_m * G.columns // first.shape[0]
    # Counted from the sample's first, or a loop over blocks would keep every offset in registers.
    channel = block * values.shape[1] + tl.arange(0, values.shape[1])[:, None]
    mask = exists[None, :]
    if G.out_channels % G.block_c != 0:
        mask &= channel < G.out_channels
    first, planes = tl.broadcast(first[None, :], channel * plane)
    values = tl.permute(values.to(out_ptr.dtype.element_ty), [1, 0, 2])
    # Flat, or the compiler could as well give a warp 32 channels of one pixel.
    offsets, mask = tl.ravel(first) + tl.ravel(planes), tl.ravel(tl.broadcast_to(mask, first.shape))
    if RUN > 1:
        offsets = tl.multiple_of(offsets, RUN)[:, None] + tl.arange(0, RUN)[None, :]
        mask = mask[:, None]
    tl.store(out_ptr + offsets, tl.reshape(values, offsets.shape), mask)


@device_function
def _is_below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return index.to(tl.uint32, bitcast=True) < size.to(tl.uint32, bitcast=True)
