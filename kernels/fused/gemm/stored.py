"""Each row's minimum from features in memory, for the groups that a tile would hold badly."""

import triton.language as tl
from torch import Tensor

from ..arithmetic import INF, min_keeping_nan, minimum_keeping_nan
from ..launch import Kernel, await_earlier_kernel, cdiv, device_function, power_of_two_from
from ..plan import Buffer, Plan
from .tile import lower_minima, safe_to_square

_VALUES_PER_STEP = 4096
_FEATURES_PER_STEP = 1024  # which leaves four rows to share the norm's weights


def normalise_stored(
    plan: Plan, features: Buffer, per_feature: Tensor, minima: Buffer,
    groups: int, group: int, eps: float,
) -> None:  # fmt: skip
    rows, padded = features.shape
    block = min(power_of_two_from(group), _VALUES_PER_STEP)
    together = min(power_of_two_from(groups), max(1, _FEATURES_PER_STEP // block))
    block_m = _VALUES_PER_STEP // (together * block)
    plan.launch(
        _normalise_stored, cdiv(rows, block_m) * cdiv(groups, together),
        features, per_feature, minima, eps, rows,
        PADDED_N=padded, GROUPS=groups, GROUP=group,
        BLOCK_M=block_m, TOGETHER=together, BLOCK=block,
    )  # fmt: skip


@Kernel
def _normalise_stored(
    features_ptr: tl.tensor, per_feature_ptr: tl.tensor, minima_ptr: tl.tensor,
    eps: tl.float32, rows: tl.int32,
    PADDED_N: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, TOGETHER: tl.constexpr, BLOCK: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Where a group takes one step, as nearly all do, the compiler loads it once for all passes."""
    await_earlier_kernel(STARTS_EARLY)
    ACROSS: tl.constexpr = (GROUPS + TOGETHER - 1) // TOGETHER
    # Spare rows and groups repeat the last, which changes no minimum.
    row = tl.minimum(tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M), rows - 1)
    group = tl.minimum(tl.program_id(0) % ACROSS * TOGETHER + tl.arange(0, TOGETHER), GROUPS - 1)
    first = group[None, :, None] * GROUP
    features_ptr += row.to(tl.int64)[:, None, None] * PADDED_N + first
    zeros = tl.zeros([BLOCK_M, TOGETHER, 1], tl.float32)

    mean, rest, peak, squares, least = zeros, zeros, zeros, zeros, zeros + INF
    for start in range(0, GROUP, BLOCK):
        values = _load(features_ptr, start, GROUP, BLOCK)
        mean += tl.sum(values * (1 / GROUP), 2, keep_dims=True)
    # 1 / GROUP is rounded, and equal values must still come out as zeros.
    for start in range(0, GROUP, BLOCK):
        values = _load(features_ptr, start, GROUP, BLOCK) - mean
        values = tl.where(_exists(start, GROUP, BLOCK), values, 0.0)
        rest += tl.sum(values * (1 / GROUP), 2, keep_dims=True)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 2, keep_dims=True))
    scale = safe_to_square(peak)
    for start in range(0, GROUP, BLOCK):
        values = (_load(features_ptr, start, GROUP, BLOCK) - mean - rest) * scale
        values = tl.where(_exists(start, GROUP, BLOCK), values, 0.0)
        squares += tl.sum(values * values, 2, keep_dims=True)
    inverse = tl.rsqrt(squares * (1 / GROUP) + eps)
    for start in range(0, GROUP, BLOCK):
        values = (_load(features_ptr, start, GROUP, BLOCK) - mean - rest) * scale * inverse
        values *= _load(per_feature_ptr + 2 * PADDED_N + first, start, GROUP, BLOCK)
        values += _load(per_feature_ptr + 3 * PADDED_N + first, start, GROUP, BLOCK)
        values = tl.where(_exists(start, GROUP, BLOCK), values, INF)
        least = minimum_keeping_nan(least, min_keeping_nan(values, 2)[:, :, None])
    least = min_keeping_nan(tl.reshape(least, [BLOCK_M, TOGETHER]), 1)
    lower_minima(minima_ptr + row, least, None)


@device_function
def _exists(start: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, BLOCK) < GROUP)[None, None, :]


@device_function
def _load(
    group_ptrs: tl.tensor, start: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    index = (start + tl.arange(0, BLOCK))[None, None, :]
    return tl.load(group_ptrs + index, index < GROUP, 0.0)
