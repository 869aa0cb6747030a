"""Each row's minimum, for any type and any numbers of features and groups.

A group is padded to a *slot*, a power of two, and normalised on the accumulators. One that would
fill it badly takes the next smaller slot, and a *tail* for the rest, with an accumulator of its
own. Where padding still costs more than storing the features, or no tile is wide enough, `stored`
finishes the work.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ...operands import GroupnormMin
from .. import rules
from ..arithmetic import INF, min_keeping_nan, minimum_keeping_nan, multiply
from ..launch import Kernel, await_earlier_kernel, cdiv, device_function
from ..plan import Buffer, Plan
from ..tuning import Tuning
from .halves import LOW_SCALE, PADDING, split_weights
from .rows import pack_rows
from .stored import normalise_stored
from .tile import (
    affine_terms,
    features_by_thread,
    in_feature_order,
    locate,
    lower_minima,
    safe_to_square,
)


def prepare(operands: GroupnormMin, tuned: Tuning) -> Callable[[Plan], Buffer]:
    groups, is_split = operands.num_groups, operands.weight.dtype == torch.float32
    group = len(operands.weight) // groups
    slot, tail, stores, segment, tiles = rules.gemm(
        group, operands.weight.shape[1], is_split, tuned
    )
    all_slots = cdiv(groups * slot, PADDING) * PADDING
    all_tails = cdiv(all_slots // slot * tail, PADDING) * PADDING

    def in_slots(tensor: Tensor) -> Tensor:
        """All the slots, and then all the tails."""
        by_group = pad(tensor.reshape(groups, group, -1), (0, 0, 0, slot + tail - group))
        slots, tails = (part.flatten(0, 1) for part in by_group.split([slot, tail], 1))
        slots = pad(slots, (0, 0, 0, all_slots - len(slots)))
        return torch.cat([slots, pad(tails, (0, 0, 0, all_tails - len(tails)))])

    weight = in_slots(operands.weight)
    if is_split:
        weight, unscale, *_ = split_weights(weight)
    else:
        weight = pad(weight, (0, -weight.shape[1] % rules.LONGEST_GEMM_STEP)).contiguous()
        unscale = torch.ones(len(weight), device=weight.device)
    vectors = (operands.linear_bias, operands.norm_weight, operands.norm_bias)
    per_feature = torch.stack([unscale, *(in_slots(vector.float())[:, 0] for vector in vectors)])
    sizes = {"N": groups * slot, "PADDED_N": len(weight), "K": weight.shape[-1]}
    sizes |= {"GROUP": group, "SLOT": slot, "SPLIT": is_split, "SEGMENT": segment, "STORES": stores}

    def describe(plan: Plan) -> Buffer:
        rows, x = plan.input.shape[0], pack_rows(plan, weight.shape[-1])
        parts = rules.quickest_parts(tiles, rows, groups * slot, tuned)
        target = plan.scratch(rows, len(weight)) if stores else x.minima
        for tile, part in zip(tiles, parts, strict=True):
            plan.launch(
                _multiply_groups, cdiv(rows, tile["BLOCK_M"]) * cdiv(len(part), tile["BLOCK_N"]),
                x.values, x.unscale, weight, per_feature, target, operands.eps,
                rows, len(part), part.start // tile["BLOCK_N"],
                COLUMNS=x.values.shape[-1], FIRST_TAIL=all_slots, **sizes, **tile,
            )  # fmt: skip
        if stores:
            normalise_stored(plan, target, per_feature, x.minima, groups, group, operands.eps)
        return x.minima

    return describe


@Kernel
def _multiply_groups(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, weight_ptr: tl.tensor, per_feature_ptr: tl.tensor,
    target_ptr: tl.tensor, eps: tl.float32,
    rows: tl.int32, features: tl.int32, skipped_tiles: tl.int32,
    COLUMNS: tl.constexpr, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr,
    FIRST_TAIL: tl.constexpr, GROUP: tl.constexpr, SLOT: tl.constexpr, SPLIT: tl.constexpr,
    SEGMENT: tl.constexpr, STORES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TAIL_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The target is the features, or else the minima. With no tail, all of its code is dead."""
    await_earlier_kernel(STARTS_EARLY)
    tile_m, tile_n = locate(rows, features, BLOCK_M, BLOCK_N)
    tile_n += skipped_tiles
    row = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    mask_m, k = row < rows, tl.arange(0, BLOCK_K)
    WIDTH: tl.constexpr = TAIL_N if TAIL_N else BLOCK_N
    first, first_tail = tile_n * BLOCK_N, tile_n * WIDTH + (FIRST_TAIL if TAIL_N else 0)
    column, tail_column = first + tl.arange(0, BLOCK_N), first_tail + tl.arange(0, WIDTH)
    multiplied = column if STORES else first + features_by_thread(BLOCK_N)
    multiplied_tail = first_tail + features_by_thread(WIDTH)
    x_ptrs = x_ptr + row[:, None] * (COLUMNS + COLUMNS * SPLIT) + k[None, :]
    weight_ptrs = weight_ptr + multiplied.to(tl.int64)[None, :] * (K + K * SPLIT) + k[:, None]
    tail_ptrs = weight_ptr + multiplied_tail.to(tl.int64)[None, :] * (K + K * SPLIT) + k[:, None]
    slots, tails = _products(
        x_ptrs, weight_ptrs, tail_ptrs, mask_m, COLUMNS, SPLIT, SEGMENT, TAIL_N, BLOCK_K
    )
    if not STORES:
        slots, tails = in_feature_order(slots), in_feature_order(tails)
    unscale = tl.load(unscale_ptr + row, mask_m, 0.0) if SPLIT else 1.0
    slots = _features(slots, unscale, per_feature_ptr + column, PADDED_N, SPLIT)
    if STORES:
        # In halves, or the widest tile would spill registers on its way through shared memory.
        left, right = tl.split(tl.permute(tl.reshape(slots, [BLOCK_M, 2, BLOCK_N // 2]), [0, 2, 1]))
        targets = target_ptr + (row * PADDED_N + first)[:, None] + tl.arange(0, BLOCK_N // 2)
        tl.store(targets, left, mask_m[:, None])
        tl.store(targets + BLOCK_N // 2, right, mask_m[:, None])
    else:
        tails = _features(tails, unscale, per_feature_ptr + tail_column, PADDED_N, SPLIT)
        GROUPS: tl.constexpr = BLOCK_N // SLOT
        slots, tails = _normalise(
            tl.reshape(slots, [BLOCK_M, GROUPS, SLOT]),
            tl.reshape(tails, [BLOCK_M, GROUPS, WIDTH // GROUPS]), eps, GROUP,
        )  # fmt: skip
        least = _least(slots, per_feature_ptr + column, PADDED_N, GROUP)
        if TAIL_N:
            in_tails = _least(tails, per_feature_ptr + tail_column, PADDED_N, GROUP - SLOT)
            least = minimum_keeping_nan(least, in_tails)
        if N % BLOCK_N != 0:
            least = tl.where((first + tl.arange(0, GROUPS) * SLOT < N)[None, :], least, INF)
        lower_minima(target_ptr + row, min_keeping_nan(least, 1), mask_m)


@device_function
def _products(
    x_ptrs: tl.tensor, weight_ptrs: tl.tensor, tail_ptrs: tl.tensor, mask_m: tl.tensor,
    K: tl.constexpr, SPLIT: tl.constexpr, SEGMENT: tl.constexpr, TAIL_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The cross terms of split operands come first, so all three share one accumulator."""
    acc = tl.zeros([x_ptrs.shape[0], weight_ptrs.shape[1]], tl.float32)
    tails = tl.zeros([x_ptrs.shape[0], tail_ptrs.shape[1]], tl.float32)
    if SPLIT:
        for start in range(0, 2 * K, BLOCK_K):
            x = tl.load(x_ptrs + start, mask_m[:, None], 0.0)
            other_half = tl.multiple_of((start + K) % (2 * K), BLOCK_K)  # or it loads one by one
            acc = multiply(x, tl.load(weight_ptrs + other_half), acc)
            if TAIL_N:
                tails = multiply(x, tl.load(tail_ptrs + other_half), tails)
        acc, tails = acc * (1 / LOW_SCALE), tails * (1 / LOW_SCALE)
    if SEGMENT:  # tensor cores truncate as they add, so a long sum is made of short ones
        for first in range(0, K, SEGMENT):
            part = tl.zeros_like(acc)
            for start in range(first, tl.minimum(first + SEGMENT, K), BLOCK_K):
                x = tl.load(x_ptrs + start, mask_m[:, None], 0.0)
                part = multiply(x, tl.load(weight_ptrs + start), part)
            acc += part
    else:
        for start in range(0, K, BLOCK_K):
            exists = mask_m[:, None]
            if K % BLOCK_K != 0:
                exists &= (start + tl.arange(0, BLOCK_K) < K)[None, :]
            x = tl.load(x_ptrs + start, exists, 0.0)
            acc = multiply(x, tl.load(weight_ptrs + start), acc)
            if TAIL_N:
                tails = multiply(x, tl.load(tail_ptrs + start), tails)
    return acc, tails


@device_function
def _features(
    product: tl.tensor, unscale: tl.tensor, per_feature_ptr: tl.tensor,
    PADDED_N: tl.constexpr, SPLIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SPLIT:
        product *= unscale[:, None] * tl.load(per_feature_ptr)[None, :]
    return product + tl.load(per_feature_ptr + PADDED_N)[None, :]


@device_function
def _normalise(slots: tl.tensor, tails: tl.tensor, eps: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Both are (rows, groups, features), and their padding is zeros."""
    SLOT: tl.constexpr = slots.shape[2]
    HAS_TAIL: tl.constexpr = GROUP > SLOT
    for _ in tl.static_range(1 if GROUP == SLOT else 2):
        # Twice if 1 / GROUP is rounded, since equal values must still come out as zeros.
        mean = _total(slots * (1 / GROUP), tails * (1 / GROUP), HAS_TAIL)
        slots, tails = _real(slots - mean, GROUP, 0.0), _real(tails - mean, GROUP - SLOT, 0.0)
    peak = tl.max(tl.abs(slots), 2, keep_dims=True)
    if HAS_TAIL:
        peak = tl.maximum(peak, tl.max(tl.abs(tails), 2, keep_dims=True))
    slots, tails = slots * safe_to_square(peak), tails * safe_to_square(peak)
    inverse = tl.rsqrt(_total(slots * slots, tails * tails, HAS_TAIL) * (1 / GROUP) + eps)
    return slots * inverse, tails * inverse


@device_function
def _total(slots: tl.tensor, tails: tl.tensor, HAS_TAIL: tl.constexpr) -> tl.tensor:
    total = tl.sum(slots, 2, keep_dims=True)
    if HAS_TAIL:
        total += tl.sum(tails, 2, keep_dims=True)
    return total


@device_function
def _real(groups: tl.tensor, COUNT: tl.constexpr, padding: tl.constexpr) -> tl.tensor:
    """The first COUNT features of each."""
    if groups.shape[2] > COUNT:
        groups = tl.where((tl.arange(0, groups.shape[2]) < COUNT)[None, None, :], groups, padding)
    return groups


@device_function
def _least(
    groups: tl.tensor, per_feature_ptr: tl.tensor, PADDED_N: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Of each normalised group, after the affine step."""
    weight, bias = affine_terms(per_feature_ptr, PADDED_N)
    values = tl.reshape(groups, [groups.shape[0], weight.shape[1]]) * weight + bias
    return min_keeping_nan(_real(tl.reshape(values, groups.shape), COUNT, INF), 2)
