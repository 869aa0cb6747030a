"""Minima at float32 accuracy, from three float16 products: only low * low, at 2^-22, is left out.

The cross terms have an accumulator of their own, so that they add no truncations to the large one.
On a B200 or B300, Triton up to 3.8 reads an accumulator that two products in a loop share before
the second has finished. So they have one each, except where the tuning has SHARES_ACCUMULATOR.
"""

import triton.language as tl

from ..arithmetic import INF, invert_power_of_two, min_keeping_nan
from ..launch import Kernel, await_earlier_kernel, cdiv, device_function
from ..plan import Plan
from ..tuning import Launch
from .halves import LOW_SCALE, split
from .layer import Layer
from .rows import Rows
from .screen import Candidates
from .tile import affine_terms, locate, lower_minima, normalise

_REDO_PROGRAMS = 8  # for each processor


def multiply_whole(
    plan: Plan, x: Rows, layer: Layer, launch: Launch, candidates: Candidates | None = None
) -> None:
    """Every feature of every row, or of the rows that the screen found crowded."""
    rows = plan.input.shape[0]
    plan.launch(
        _multiply_norm_min, cdiv(rows, launch["BLOCK_M"]) * cdiv(layer.features, launch["BLOCK_N"]),
        x.values, x.unscale, layer.halves, layer.per_feature, x.minima,
        candidates.crowded if candidates else x.minima, layer.eps, rows,
        **layer.sizes, ONLY_CROWDED=candidates is not None, **launch,
    )  # fmt: skip


def redo(plan: Plan, x: Rows, layer: Layer, candidates: Candidates) -> None:
    launch = dict(layer.tuned.gemm_redo)
    launch["BLOCK_K"] = max(32, launch["BLOCK_K"] * 16 // layer.unit)
    launch["num_warps"] = max(launch["num_warps"], min(4, layer.unit // 16))
    plan.launch(
        _redo_units, min(candidates.chunks.shape[0], _REDO_PROGRAMS * layer.tuned.processors),
        plan.input, x.unscale, layer.halves, layer.per_feature, x.minima,
        candidates.counts, candidates.rows, candidates.chunks, layer.eps, plan.input.shape[0],
        **layer.sizes, COLUMNS=plan.input.shape[1], UNIT=layer.unit, **launch,
    )  # fmt: skip


@device_function
def _minima(
    product: tl.tensor, unscale: tl.tensor, per_feature_ptr: tl.tensor, column: tl.tensor,
    eps: tl.tensor, N: tl.constexpr, PADDED_N: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    normalised, _ = normalise(
        product, unscale, per_feature_ptr + column, eps, PADDED_N, GROUP, ANY_RANGE=True
    )
    weight, bias = affine_terms(per_feature_ptr + column, PADDED_N)
    values = tl.reshape(normalised, product.shape) * weight + bias
    return min_keeping_nan(tl.where((column < N)[None, :], values, INF), 1)


@Kernel
def _multiply_norm_min(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, weight_ptr: tl.tensor, per_feature_ptr: tl.tensor,
    minima_ptr: tl.tensor, crowded_ptr: tl.tensor, eps: tl.float32, rows: tl.int32,
    N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    ONLY_CROWDED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SHARES_ACCUMULATOR: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    tile_m, tile_n = locate(rows, N, BLOCK_M, BLOCK_N)
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = row < rows
    wanted = mask_m
    if ONLY_CROWDED:
        crowded = tl.load(crowded_ptr + row, mask_m, 0)
        if tl.max(crowded) == 0:
            return
        wanted = crowded > 0
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + row.to(tl.int64)[:, None] * (2 * K) + k[None, :]
    weight_ptrs = weight_ptr + column.to(tl.int64)[None, :] * (2 * K) + k[:, None]
    main = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    cross = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    other_cross = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        x_high = tl.load(x_ptrs + start, wanted[:, None], 0.0)
        x_low = tl.load(x_ptrs + K + start, wanted[:, None], 0.0)
        weight_high = tl.load(weight_ptrs + start)
        weight_low = tl.load(weight_ptrs + K + start)
        main = tl.dot(x_high, weight_high, main)
        cross = tl.dot(x_high, weight_low, cross)
        if SHARES_ACCUMULATOR:
            cross = tl.dot(x_low, weight_high, cross)
        else:
            other_cross = tl.dot(x_low, weight_high, other_cross)
    if not SHARES_ACCUMULATOR:
        cross += other_cross
    product, unscale = main + cross * (1 / LOW_SCALE), tl.load(unscale_ptr + row, mask_m, 0.0)
    minima = _minima(product, unscale, per_feature_ptr, column, eps, N, PADDED_N, GROUP)
    lower_minima(minima_ptr + row, minima, wanted)


@Kernel
def _redo_units(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, weight_ptr: tl.tensor, per_feature_ptr: tl.tensor,
    minima_ptr: tl.tensor, counts_ptr: tl.tensor, lists_ptr: tl.tensor, chunks_ptr: tl.tensor,
    eps: tl.float32, rows: tl.int32,
    N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each half of a feature is a column of its own. The few rows are split as they are read."""
    await_earlier_kernel(STARTS_EARLY)
    k = tl.arange(0, BLOCK_K)
    for chunk in range(
        tl.program_id(0), tl.load(counts_ptr + tl.cdiv(N, UNIT)), tl.num_programs(0)
    ):
        unit, first = (
            tl.load(chunks_ptr + 2 * chunk).to(tl.int64),
            tl.load(chunks_ptr + 2 * chunk + 1),
        )
        count, list_ptr = tl.load(counts_ptr + unit), lists_ptr + unit * rows
        half_column = 2 * unit * UNIT + tl.arange(0, 2 * UNIT)
        weight_ptrs = weight_ptr + half_column[None, :] * K + k[:, None]
        place = first + tl.arange(0, BLOCK_M)
        listed = place < count
        row = tl.load(list_ptr + place, listed, 0)
        unscale = tl.load(unscale_ptr + row)
        scale = invert_power_of_two(unscale)[:, None]
        x_ptrs = x_ptr + row.to(tl.int64)[:, None] * COLUMNS + k[None, :]
        with_high = tl.zeros([BLOCK_M, 2 * UNIT], tl.float32)
        with_low = tl.zeros([BLOCK_M, 2 * UNIT], tl.float32)
        for start in range(0, K, BLOCK_K):
            exists = listed[:, None] & (start + k < COLUMNS)[None, :]
            high, low = split(tl.load(x_ptrs + start, exists, 0.0) * scale)
            weight = tl.load(weight_ptrs + start)
            with_high, with_low = tl.dot(high, weight, with_high), tl.dot(low, weight, with_low)
        main, cross = tl.split(tl.reshape(with_high, [BLOCK_M, UNIT, 2]))
        cross += tl.split(tl.reshape(with_low, [BLOCK_M, UNIT, 2]))[0]
        product, column = main + cross * (1 / LOW_SCALE), unit * UNIT + tl.arange(0, UNIT)
        minima = _minima(product, unscale, per_feature_ptr, column, eps, N, PADDED_N, GROUP)
        lower_minima(minima_ptr + row, minima, listed)
