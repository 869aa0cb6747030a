"""Tile sizes from the geometry alone, so that nothing is timed or compiled while serving.

The rules follow the fastest tiles of a sweep over drawn geometries on an H100. For each cycle one
processor can do 4,096 float16 operations, but read only about 40 bytes from L2 and move 14 to or
from DRAM. A tile of m x n does m n / (m + n) operations for each byte that it reads, so larger is
better until its sums, m n / threads, crowd the 255 registers of a thread. A short sum does better
in small tiles, several to a processor, so that one multiplies during another's epilogue.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ..operands import HALF_TYPES, TransposedConv
from .conv.geometry import Geometry
from .launch import cdiv, power_of_two_from
from .tuning import Launch, Tuning

LONGEST_GEMM_STEP = 128
_FLOPS_PER_STORED_BYTE = 180  # 40 bytes at 64 operations each, in the time of 14
_SHORT_SUM, _LONG_SUM = 4, 13  # steps
ALL_REGISTERS = 255  # given no limit, the assembler picks a lower one and may spill to reach it
REPACKING = {"num_warps": 8, "maxnreg": ALL_REGISTERS}  # whose loop keeps more addresses
_RESERVED_BYTES = 1024  # of shared memory, for each program
_WAVES = 8  # of programs, so that the last, partly empty one costs little
_PRODUCTS_PER_STORED_FEATURE = 1000  # that take as long as writing it and reading it back
_LONGEST_BAND = 32  # which keeps float32 sums accurate
_LONGEST_EXACT_SUM, _SEGMENT = 16384, 8192  # in float32, truncation costs 6e-6 for each 8,192


def reads_in_place(conv: TransposedConv) -> bool:
    """Where one program reads each pixel once, packing would only triple the traffic."""
    is_pointwise = (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))
    return is_pointwise and conv.weight.dtype in HALF_TYPES and conv.out_channels <= 128


def convolution(g: Geometry, itemsize: int, tuned: Tuning) -> tuple[Geometry, Launch]:
    """The geometry with its tile, and the compiler's options."""
    columns = power_of_two_from(g.stride_w) if _joins_columns(g, itemsize) else 1
    block_n = min(power_of_two_from(g.out_channels * columns, least=16), 128)
    tiled = dataclasses.replace(g, block_m=128, block_n=block_n, columns=columns)
    long, short = (dataclasses.replace(tiled, block_k=k) for k in (64, 32))
    tiled = short if 2 * long.steps > 1.25 * short.steps else long
    if tuned.wide_tiles:
        return _for_wide_tiles(tiled, tuned.shared_bytes)
    if g.reduces_channels and g.stores_pixels and tiled.blocks > 1:
        # Stores in a loop transpose the tile in shared memory that the operands may still occupy.
        tiled = dataclasses.replace(tiled, block_m=64, block_k=32)
    return _fitted(tiled, tuned.shared_bytes, warps=4 if block_n <= 64 else 8)


def _for_wide_tiles(g: Geometry, whole: int) -> tuple[Geometry, Launch]:
    half, quarter = (whole // programs - _RESERVED_BYTES for programs in (2, 4))
    if g.block_n <= 64:
        return _fitted(g, half, warps=4)
    is_long = g.steps >= _LONG_SUM
    if g.reduces_channels and g.stores_pixels and g.blocks > 1:  # two blocks would multiply twice
        block_n = 256 if g.blocks == 2 else 128
        return _fitted(dataclasses.replace(g, block_m=64, block_n=block_n), whole, warps=8)
    if is_long and g.blocks % 2 == 0:
        return _fitted(dataclasses.replace(g, block_n=256), whole, warps=8)
    if is_long and not g.stores_pixels:
        return _fitted(dataclasses.replace(g, block_m=256), whole, warps=8)
    if g.stores_pixels and g.steps <= _SHORT_SUM:
        registers = ALL_REGISTERS if g.in_place else 128  # a quarter of a processor's
        return _fitted(dataclasses.replace(g, block_m=64), quarter, warps=4, maxnreg=registers)
    return _fitted(g, half, warps=8 if g.reduces_channels and g.stores_pixels else 4)


def _fitted(
    g: Geometry, shared_bytes: int, warps: int, maxnreg: int = ALL_REGISTERS
) -> tuple[Geometry, Launch]:
    stages = min(3, shared_bytes // _stage_bytes(g.block_m, g.block_n, g.block_k))
    return g, {"num_warps": warps, "num_stages": stages, "maxnreg": maxnreg}


def _joins_columns(g: Geometry, itemsize: int) -> bool:
    """Side by side, column phases share their pixels and store whole sectors, but add zero taps."""
    columns = power_of_two_from(g.stride_w)
    if g.out_channels * columns <= 128:
        return True
    if g.reduces_channels:  # which would then take more blocks
        return False
    zero_taps = cdiv(g.kernel_w, g.stride_w) * columns - g.kernel_w
    wasted = 2 * g.channels * g.kernel_h * zero_taps / (g.stride_h * g.stride_w)
    return wasted < _FLOPS_PER_STORED_BYTE * itemsize * (g.stride_w - 1)


def band_rows(rows: int, programs: int, tuned: Tuning) -> int:
    """Of `rows`, how many one program takes, if there would be `programs` with one row each."""
    most = max(1, min(programs // (_WAVES * tuned.processors), _LONGEST_BAND))
    return cdiv(rows, cdiv(rows, most))


def packing(channels: int, folds: bool) -> dict[str, int]:
    """Lines of 128 bytes or more, both in and out. A fold also holds its sums in registers."""
    block_c = min(power_of_two_from(channels), 32 if folds else 64)
    return {"BLOCK_C": block_c, "BLOCK_P": (2048 if folds else 4096) // block_c, "num_warps": 4}


class Gemm(NamedTuple):
    slot: int  # the features that a group is padded to
    tail: int  # or, if not 0, that those beyond its slot are
    stores: bool  # whether the features go through memory, in which case nothing is padded
    segment: int  # the length of the partial sums, or 0 for one whole sum
    tiles: Sequence[
        Launch
    ]  # from the smallest; all are compiled, for any batch size to choose from


def gemm(group: int, in_features: int, is_split: bool, tuned: Tuning) -> Gemm:
    segment = _SEGMENT if is_split and in_features > _LONGEST_EXACT_SUM else 0
    slot, tail = power_of_two_from(group), 0
    has_registers = tuned.wide_tiles and not segment
    if has_registers and 4 * group <= 3 * slot and slot <= 256:
        slot //= 2
        tail = power_of_two_from(group - slot, least=max(1, slot // 8))
    padding = ((slot + tail) / group - 1) * in_features * (3 if is_split else 1)
    if stores := slot > 256 or padding > _PRODUCTS_PER_STORED_FEATURE:
        slot, tail, shapes = group, 0, [(64, 64), (128, 128)]
    else:
        widest = (64 if tuned.wide_tiles else 32, 256)
        shapes = [(64, max(slot, 64)), (128, 128)] if slot <= 128 else [widest]
    shapes += [(128, 256)] if has_registers and 4 * tail <= slot else []
    tiles = [_gemm_tile(m, n, n * tail // slot, tuned) for m, n in shapes]
    return Gemm(slot, tail, stores, segment, tiles)


def _gemm_tile(m: int, n: int, tail: int, tuned: Tuning) -> Launch:
    """The longest steps of which three fit."""
    steps = (LONGEST_GEMM_STEP, 64, 32) if m == 64 and tail < 64 and tuned.wide_tiles else (64, 32)
    k = next(k for k in steps if 3 * _stage_bytes(m, n + tail, k) <= tuned.shared_bytes)
    stages = min(4, tuned.shared_bytes // _stage_bytes(m, n + tail, k))
    warps = 8 if n >= 128 and (m > 64 or not tail) else 4
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": ALL_REGISTERS}
    return {"BLOCK_M": m, "BLOCK_N": n, "TAIL_N": tail, "BLOCK_K": k, **options}


def quickest_tile(tiles: Sequence[Launch], rows: int, features: int, tuned: Tuning) -> Launch:
    return min(tiles, key=lambda tile: _bytes_read(tile, rows, features, tuned))


def quickest_parts(tiles: Sequence[Launch], rows: int, features: int, tuned: Tuning) -> list[range]:
    """The features of each tile. Where a last wave would be nearly empty, a smaller one ends it."""
    whole = quickest_tile(tiles, rows, features, tuned)
    options = [[range(features if tile is whole else 0) for tile in tiles]]
    *smaller, largest = tiles
    down, width = cdiv(rows, largest["BLOCK_M"]), largest["BLOCK_N"]
    full_waves = down * (features // width) // tuned.processors
    if 0 < (cut := full_waves * tuned.processors // down * width) < features and smaller:
        last = quickest_tile(smaller, rows, features - cut, tuned)
        rest = [range(cut, features if tile is last else cut) for tile in smaller]
        options.append([*rest, range(cut)])

    def cost(parts: list[range]) -> int:
        pairs = zip(tiles, parts, strict=True)
        return sum(_bytes_read(tile, rows, len(part), tuned) for tile, part in pairs)

    return min(options, key=cost)


def _bytes_read(tile: Launch, rows: int, features: int, tuned: Tuning) -> int:
    """By the busiest processor, for each step along the rows."""
    m, n = tile["BLOCK_M"], tile["BLOCK_N"]
    waves = cdiv(cdiv(rows, m) * cdiv(features, n), tuned.processors)
    return waves * (m + n + tile.get("TAIL_N", 0))


def _stage_bytes(m: int, n: int, k: int) -> int:
    return 2 * (m + n) * k
