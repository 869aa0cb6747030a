"""Each row's minimum, for any type and any numbers of features and groups.

A group is padded to a *slot*, a power of two, and normalised on the accumulators. Where that would
cost more than storing the features, or no tile is wide enough, `stored` finishes the work.
"""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ...operands import GroupnormMin
from .. import rules
from ..arithmetic import INF, min_keeping_nan, multiply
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
    slot, stores, segment, tiles = rules.gemm(group, operands.weight.shape[1], is_split, tuned)

    def in_slots(tensor: Tensor) -> Tensor:
        by_group = pad(tensor.reshape(groups, group, -1), (0, 0, 0, slot - group))
        return pad(by_group.flatten(0, 1), (0, 0, 0, -groups * slot % PADDING))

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
        chosen = rules.quickest_tile(tiles, rows, groups * slot, tuned)
        target = plan.scratch(rows, len(weight)) if stores else x.minima
        for tile in tiles:
            programs = cdiv(rows, tile["BLOCK_M"]) * cdiv(groups * slot, tile["BLOCK_N"])
            plan.launch(
                _multiply_groups, programs if tile is chosen else 0,
                x.values, x.unscale, weight, per_feature, target, operands.eps, rows,
                COLUMNS=x.values.shape[-1], **sizes, **tile,
            )  # fmt: skip
        if stores:
            normalise_stored(plan, target, per_feature, x.minima, groups, group, operands.eps)
        return x.minima

    return describe


@Kernel
def _multiply_groups(
    x_ptr: tl.tensor, unscale_ptr: tl.tensor, weight_ptr: tl.tensor, per_feature_ptr: tl.tensor,
    target_ptr: tl.tensor, eps: tl.float32, rows: tl.int32,
    COLUMNS: tl.constexpr, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, SLOT: tl.constexpr, SPLIT: tl.constexpr, SEGMENT: tl.constexpr,
    STORES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The target is the features, or else the minima."""
    await_earlier_kernel(STARTS_EARLY)
    tile_m, tile_n = locate(rows, N, BLOCK_M, BLOCK_N)
    row = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    column, k = tile_n * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    mask_m = row < rows
    multiplied = column if STORES else tile_n * BLOCK_N + features_by_thread(BLOCK_N)
    x_ptrs = x_ptr + row[:, None] * (COLUMNS + COLUMNS * SPLIT) + k[None, :]
    weight_ptrs = weight_ptr + multiplied.to(tl.int64)[None, :] * (K + K * SPLIT) + k[:, None]
    features = _product(x_ptrs, weight_ptrs, mask_m, COLUMNS, SPLIT, SEGMENT, BLOCK_K)
    if not STORES:
        features = in_feature_order(features)
    per_feature_ptr += column
    if SPLIT:
        unscale = tl.load(unscale_ptr + row, mask_m, 0.0)
        features *= unscale[:, None] * tl.load(per_feature_ptr)[None, :]
    features += tl.load(per_feature_ptr + PADDED_N)[None, :]

    if STORES:
        tl.store(target_ptr + row[:, None] * PADDED_N + column[None, :], features, mask_m[:, None])
    else:
        weight, bias = affine_terms(per_feature_ptr, PADDED_N)
        values = _normalise(features, eps, GROUP, SLOT) * weight + bias
        if GROUP < SLOT or N % BLOCK_N != 0:
            values = tl.where(((column % SLOT < GROUP) & (column < N))[None, :], values, INF)
        lower_minima(target_ptr + row, min_keeping_nan(values, 1), mask_m)


@device_function
def _product(
    x_ptrs: tl.tensor, weight_ptrs: tl.tensor, mask_m: tl.tensor,
    K: tl.constexpr, SPLIT: tl.constexpr, SEGMENT: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The cross terms of split operands come first, so all three share one accumulator."""
    acc = tl.zeros([x_ptrs.shape[0], weight_ptrs.shape[1]], tl.float32)
    if SPLIT:
        for start in range(0, 2 * K, BLOCK_K):
            x = tl.load(x_ptrs + start, mask_m[:, None], 0.0)
            other_half = tl.multiple_of((start + K) % (2 * K), BLOCK_K)  # or it loads one by one
            acc = multiply(x, tl.load(weight_ptrs + other_half), acc)
        acc *= 1 / LOW_SCALE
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
    return acc


@device_function
def _normalise(
    features: tl.tensor, eps: tl.tensor, GROUP: tl.constexpr, SLOT: tl.constexpr
) -> tl.tensor:
    groups = tl.reshape(features, [features.shape[0], features.shape[1] // SLOT, SLOT])
    centred = groups - tl.sum(groups * (1 / GROUP), 2, keep_dims=True)  # the padding is zeros
    if GROUP < SLOT:  # 1 / GROUP is rounded, and equal values must still come out as zeros
        is_real = (tl.arange(0, SLOT) < GROUP)[None, None, :]
        rest = tl.sum(tl.where(is_real, centred, 0.0) * (1 / GROUP), 2, keep_dims=True)
        centred = tl.where(is_real, centred - rest, 0.0)
    centred *= safe_to_square(tl.max(tl.abs(centred), 2, keep_dims=True))
    inverse = tl.rsqrt(tl.sum(centred * centred, 2, keep_dims=True) * (1 / GROUP) + eps)
    return tl.reshape(centred * inverse, features.shape)
