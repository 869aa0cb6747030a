"""What the stages do to a tile of the product: find it, normalise it, and record its minimum."""

import triton.language as tl

from ..arithmetic import scale_into_binade
from ..launch import device_function

_ROW_TILES_PER_GROUP = tl.constexpr(8)
_LOWEST = tl.constexpr(-(2**31))


@device_function
def locate(
    rows: tl.tensor, features: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Neighbouring programs share a tile of weights, so that it comes from memory once."""
    tiles_n = tl.cdiv(features, BLOCK_N)
    tile_m, tile_n = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n
    return tl.swizzle2d(tile_m, tile_n, tl.cdiv(rows, BLOCK_M), tiles_n, _ROW_TILES_PER_GROUP)


@device_function
def features_by_thread(BLOCK_N: tl.constexpr) -> tl.tensor:
    """Which of a tile's features to multiply in each column, for `in_feature_order` to undo.

    A tensor core gives a thread two columns of every eight. With neighbouring features in those,
    a group's sums need few shuffles between threads, or none.
    """
    column = tl.arange(0, BLOCK_N)
    return column % 8 // 2 * (BLOCK_N // 4) + column // 8 * 2 + column % 2


@device_function
def in_feature_order(product: tl.tensor) -> tl.tensor:
    """Moves no data: only the compiler's idea of which thread has which column changes."""
    by_thread = tl.reshape(product, [product.shape[0], product.shape[1] // 8, 4, 2])
    return tl.reshape(tl.permute(by_thread, [0, 2, 1, 3]), product.shape)


@device_function
def safe_to_square(peak: tl.tensor) -> tl.tensor:
    """A power of two, which is below 1 only for values so large that eps counts for nothing."""
    return tl.minimum(scale_into_binade(peak, 56), 1.0)


@device_function
def normalise(
    product: tl.tensor, unscale: tl.tensor, per_feature_ptr: tl.tensor, eps: tl.tensor,
    PADDED_N: tl.constexpr, GROUP: tl.constexpr, ANY_RANGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """(rows, groups, GROUP) features before the affine step, and 1 / each group's deviation.

    ANY_RANGE scales a group down if its squares could overflow, and that deviation with it.
    """
    unscale = unscale[:, None] * tl.load(per_feature_ptr)[None, :]
    features = product * unscale + tl.load(per_feature_ptr + PADDED_N)[None, :]
    groups = tl.reshape(features, [product.shape[0], product.shape[1] // GROUP, GROUP])
    if ANY_RANGE:
        centred = groups - tl.sum(groups * (1 / GROUP), 2, keep_dims=True)
        centred *= safe_to_square(tl.max(tl.abs(centred), 2, keep_dims=True))
    else:
        centred = groups - tl.sum(groups, 2, keep_dims=True) * (1 / GROUP)
    inverse = tl.rsqrt(tl.sum(centred * centred, 2, keep_dims=True) * (1 / GROUP) + eps)
    return centred * inverse, inverse


@device_function
def affine_terms(per_feature_ptr: tl.tensor, PADDED_N: tl.constexpr) -> tl.tuple:
    return (
        tl.load(per_feature_ptr + 2 * PADDED_N)[None, :],
        tl.load(per_feature_ptr + 3 * PADDED_N)[None, :],
    )


@device_function
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@device_function
def lower_minima(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """As integers in the floats' order, with NaN lowest. A minimum is the same in any order."""
    ordered = tl.where(values == values, _flip_negative(values.to(tl.int32, bitcast=True)), _LOWEST)
    tl.atomic_min(pointers, ordered, mask, sem="relaxed")


@device_function
def read_minima(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    ordered = tl.load(pointers, mask, 0)
    return tl.where(ordered == _LOWEST, -1, _flip_negative(ordered)).to(tl.float32, bitcast=True)
