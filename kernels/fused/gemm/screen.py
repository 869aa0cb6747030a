"""Find, with one float16 product, the few units of features that can hold a row's minimum.

A unit is a group, or 16 features of smaller groups. docs/kernels.md proves the bound.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import rules
from ..arithmetic import INF, invert_power_of_two, min_keeping_nan
from ..launch import Kernel, await_earlier_kernel, cdiv, power_of_two_from
from ..plan import Buffer, Plan
from .centring import centre_rows
from .layer import Layer
from .rows import Rows, split_row
from .tile import affine_terms, features_by_thread, in_feature_order, locate, normalise

# Past this share of a row's units, the whole product costs less than redoing them one by one.
_CROWDED_SHARE = 1 / 5
_NEVER_CROWDED = 4
_MOST_UNITS_A_STEP = 1024
_COLUMNS_A_STEP = tl.constexpr(2048)


class Candidates(NamedTuple):
    counts: Buffer  # (units + 1,): the length of each unit's list, then of `chunks`
    rows: Buffer  # (units, rows): for each unit, the first `count` are the rows to redo
    chunks: Buffer  # (most chunks, 2): a unit, and where in its list one program's share starts
    crowded: Buffer  # (rows,): 1 for those that are in no list, and need the whole product


def error_terms(norms: Tensor, group: int, truncation: float) -> Tensor:
    """Per group, what each of a row's three norms adds to the error of its features."""
    high, rest, weighted = norms.unflatten(1, (-1, group)).norm(dim=2)
    terms = torch.stack([rest, high + rest, truncation * weighted])
    return terms.clamp(min=torch.finfo(torch.float32).tiny).float()


def screen(plan: Plan, x: Rows, layer: Layer, terms: Tensor) -> Candidates:
    """Fills in `x`, with the values of only the crowded rows."""
    centred = centre_rows(plan, x)
    rows, units, tiles = plan.input.shape[0], layer.units, layer.tuned.gemm_screens
    chosen = rules.quickest_tile(tiles, rows, layer.features, layer.tuned)
    tiles_n = cdiv(layer.features, chosen["BLOCK_N"])
    lower, upper = plan.scratch(rows, units), plan.scratch(rows, tiles_n)
    chunk = layer.tuned.gemm_redo["BLOCK_M"]
    shapes = ((units + 1,), (units, rows), (units * cdiv(rows, chunk), 2), (rows,))
    found = Candidates(*(plan.scratch(*shape, dtype=torch.int32) for shape in shapes))
    for tile in tiles:
        plan.launch(
            _bound_minima, cdiv(rows, tile["BLOCK_M"]) * tiles_n if tile is chosen else 0,
            *centred, x.unscale, layer.halves, layer.per_feature, terms,
            lower, upper, found.counts, layer.eps, rows,
            **layer.sizes, UNIT=layer.unit, **tile,
        )  # fmt: skip
    plan.launch(
        _select, rows, lower, upper, *found, plan.input, x.values, x.unscale, rows,
        COLUMNS=plan.input.shape[1], K=layer.sizes["K"],
        UNITS=units, TILES=tiles_n, MOST=max(_NEVER_CROWDED, int(units * _CROWDED_SHARE)),
        CHUNK=chunk, BLOCK=min(power_of_two_from(units), _MOST_UNITS_A_STEP),
    )  # fmt: skip
    return found


@Kernel
def _bound_minima(
    x_ptr: tl.tensor, means_ptr: tl.tensor, norms_ptr: tl.tensor, unscale_ptr: tl.tensor,
    weight_ptr: tl.tensor, per_feature_ptr: tl.tensor, terms_ptr: tl.tensor,
    lower_ptr: tl.tensor, upper_ptr: tl.tensor, counts_ptr: tl.tensor,
    eps: tl.float32, rows: tl.int32,
    N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    tile_m, tile_n = locate(rows, N, BLOCK_M, BLOCK_N)
    # Spare rows repeat the last, which spares the loop a mask.
    row = tl.minimum(tile_m * BLOCK_M + tl.arange(0, BLOCK_M), rows - 1).to(tl.int64)
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + row[:, None] * K + k[None, :]
    multiplied = tile_n * BLOCK_N + features_by_thread(BLOCK_N)
    weight_ptrs = weight_ptr + multiplied.to(tl.int64)[None, :] * (2 * K) + k[:, None]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        acc = tl.dot(tl.load(x_ptrs + start), tl.load(weight_ptrs + start), acc)

    unscale, sums = tl.load(unscale_ptr + row), tl.load(per_feature_ptr + 4 * PADDED_N + column)
    acc = 2 * in_feature_order(acc) + tl.load(means_ptr + row)[:, None] * sums[None, :]
    normalised, inverse = normalise(
        acc, unscale, per_feature_ptr + column, eps, PADDED_N, GROUP, ANY_RANGE=False
    )
    group = (tile_n * (BLOCK_N // GROUP) + tl.arange(0, BLOCK_N // GROUP))[None, :, None]
    error = tl.zeros(inverse.shape, tl.float32)
    for term in tl.static_range(3):
        norm = tl.load(norms_ptr + 3 * row + term)[:, None, None]
        error += norm * tl.load(terms_ptr + term * (PADDED_N // GROUP) + group)
    # The sine of the most that the group's direction can turn. A zero may hide an overflow.
    turn = error * unscale[:, None, None] * inverse * (2 * GROUP**-0.5)
    turn = tl.where((turn < 1) & (inverse > 0), turn, INF)
    across = tl.sqrt(tl.maximum(GROUP - 1 - normalised * normalised, 0.0))
    slack = tl.reshape(turn * (across + turn * tl.abs(normalised)), acc.shape)
    weight, bias = affine_terms(per_feature_ptr + column, PADDED_N)
    values = tl.reshape(normalised, acc.shape) * weight + bias
    low, high = values - slack * tl.abs(weight), values + slack * tl.abs(weight)
    if N % BLOCK_N != 0:
        low, high = (
            tl.where(column[None, :] < N, low, INF),
            tl.where(column[None, :] < N, high, INF),
        )

    UNITS: tl.constexpr = (N + UNIT - 1) // UNIT
    unit = tile_n * (BLOCK_N // UNIT) + tl.arange(0, BLOCK_N // UNIT)
    lower = min_keeping_nan(tl.reshape(low, [BLOCK_M, BLOCK_N // UNIT, UNIT]), 2)
    tl.store(lower_ptr + row[:, None] * UNITS + unit[None, :], lower, (unit < UNITS)[None, :])
    tl.store(upper_ptr + row * tl.cdiv(N, BLOCK_N) + tile_n, min_keeping_nan(high, 1))
    tl.store(counts_ptr + unit, 0, (unit < UNITS) & (tile_m == 0))
    tl.store(counts_ptr + UNITS, 0, tl.program_id(0) == 0)


@Kernel
def _select(
    lower_ptr: tl.tensor, upper_ptr: tl.tensor,
    counts_ptr: tl.tensor, lists_ptr: tl.tensor, chunks_ptr: tl.tensor, crowded_ptr: tl.tensor,
    x_ptr: tl.tensor, halves_ptr: tl.tensor, unscale_ptr: tl.tensor, rows: tl.int32,
    COLUMNS: tl.constexpr, K: tl.constexpr, UNITS: tl.constexpr, TILES: tl.constexpr,
    MOST: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    ceiling = tl.full([], INF, tl.float32)
    for start in range(0, TILES, BLOCK):
        upper = tl.load(upper_ptr + row * TILES + start + index, start + index < TILES, INF)
        ceiling = tl.minimum(ceiling, tl.min(tl.where(upper == upper, upper, INF)))
    count = 0
    for listing in tl.static_range(2):  # count them, then list them unless they are too many
        for start in range(0, UNITS, BLOCK):
            unit = start + index
            lower = tl.load(lower_ptr + row * UNITS + unit, unit < UNITS, INF)
            stays = (unit < UNITS) & ~(lower > ceiling)  # NaN rules nothing out
            if listing:
                stays &= count <= MOST
                place = tl.atomic_add(counts_ptr + unit, 1, stays, sem="relaxed")
                tl.store(lists_ptr + unit.to(tl.int64) * rows + place, tl.program_id(0), stays)
                opens = stays & (place % CHUNK == 0)
                chunk = tl.atomic_add(counts_ptr + UNITS + 0 * unit, 1, opens, sem="relaxed")
                tl.store(chunks_ptr + 2 * chunk, unit, opens)
                tl.store(chunks_ptr + 2 * chunk + 1, place, opens)
            else:
                count += tl.sum(stays.to(tl.int32))
    tl.store(crowded_ptr + row, (count > MOST).to(tl.int32))
    if count > MOST:
        scale = invert_power_of_two(tl.load(unscale_ptr + row))
        split_row(x_ptr, halves_ptr, row, scale, COLUMNS, K, _COLUMNS_A_STEP)
