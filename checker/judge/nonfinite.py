"""Where an output may be NaN or infinite, and which of the three it may be."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fusedserve.models.base.precision import Precision

from .oracle import Inputs, Oracle

_TILE_REACH = 3  # how much further Winograd's F(4, 3) carries a value than its convolution does
_POOLS = {3: functional.max_pool1d, 4: functional.max_pool2d, 5: functional.max_pool3d}


def misplaced(oracle: Oracle, precision: Precision, got: Tensor) -> Iterator[Tensor]:
    """For each slice, the outputs that are of a class that no fair arithmetic gives."""
    for inputs, want, part in zip(oracle.inputs, oracle.want, oracle.split(got), strict=True):
        wrong = ~_same_class(part, want)
        if not wrong.any():
            yield wrong
            continue
        for narrow in oracle.narrow_runs(precision.level, inputs):
            wrong &= ~_fair_beside(part, narrow, want)
            del narrow
        if wrong.any():
            # Grouped otherwise, a sum of products can give Inf - Inf, or avoid it.
            could_be_regrouped = part.isnan() | (part.isinf() & want.isnan())
            wrong &= ~(could_be_regrouped & _reached(oracle, precision, inputs, want, part))
        yield wrong


def _same_class(first: Tensor, second: Tensor) -> Tensor:
    same = (first.isposinf() == second.isposinf()) & (first.isneginf() == second.isneginf())
    return same & (first.isnan() == second.isnan())


def _fair_beside(got: Tensor, narrow: Tensor, want: Tensor) -> Tensor:
    """Where a narrow type overflows and float64 does not, either is a fair output."""
    overflows = want.isfinite() & ~narrow.isfinite()
    # A finite output has no exact value to be compared with here, so the narrow one stands in.
    far = (got - narrow).abs_() > narrow.abs().clamp_(min=1e-3)
    return (_same_class(got, narrow) & ~far) | (overflows & (got.isnan() | narrow.isnan()))


def _reached(
    oracle: Oracle, precision: Precision, inputs: Inputs, want: Tensor, got: Tensor
) -> Tensor:
    """The outputs that depend on an infinity by way of a convolution or a matrix product.

    A mask of -inf reaches none: a softmax or a maximum has dropped it before any product.
    """
    met = []

    def product(x: Tensor) -> Tensor:
        met.append(bool(x.isinf().any()))
        return x.nan_to_num(torch.nan, torch.nan, torch.nan)

    def convolution(x: Tensor) -> Tensor:
        # A kernel that promises nothing about a NaN may spread that over a tile too.
        spoiled = ~x.isfinite() if precision.result_jitter else x.isinf()
        met.append(bool(spoiled.any()))
        return x.masked_fill(_tiles(spoiled), torch.nan) if met[-1] else x

    run = oracle.run(convolution=convolution, product=product, instead=[inputs])
    reached = next(run).isnan() & any(met)
    del run
    if (want.isnan() & got.isinf()).any():  # what a NaN in the input reaches is NaN in any order
        spoiled = next(oracle.run(lambda x: x.nan_to_num(torch.nan, 1.0, -1.0), instead=[inputs]))
        reached &= ~(spoiled.isnan() & got.isinf())
    return reached


def _tiles(spoiled: Tensor) -> Tensor:
    """Widened along the spatial axes only: a depthwise convolution keeps its channels apart."""
    if spoiled.dim() not in _POOLS:
        return spoiled
    anywhere = spoiled.any(1, keepdim=True).float()
    padded = functional.pad(anywhere, (_TILE_REACH,) * 2 * (spoiled.dim() - 2))
    near: Tensor = _POOLS[spoiled.dim()](padded, 2 * _TILE_REACH + 1, 1).bool()
    return near & spoiled.any(tuple(range(2, spoiled.dim())), keepdim=True)
