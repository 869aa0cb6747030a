"""A product of many factors can leave float32's range part of the way, and not come back.

Where it does depends on how a kernel groups the factors, and every grouping is right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .selection import operation_name

LONG_PRODUCTS = ("cumprod", "prod")

_RANGE = torch.finfo(torch.float32)


@dataclass(eq=False)
class LeavingTheRange(TorchFunctionMode):
    """Gives NaN where some adjacent factors overflow, or else 0 where some underflow."""

    overflows: bool

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        result = func(*args, **kwargs)
        if name not in LONG_PRODUCTS or not (args and args[0].dim() and result.is_floating_point()):
            return result
        axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        factors, axis = (args[0].flatten(), 0) if axis is None else (args[0], axis)
        has_left = self._has_left(factors, axis)
        has_left = has_left.any(axis).reshape(result.shape) if name == "prod" else has_left
        return result.masked_fill(has_left, math.nan if self.overflows else 0.0)

    def _has_left(self, factors: Tensor, axis: int) -> Tensor:
        logs = factors.double().abs().log_().nan_to_num_(0.0, 0.0, 0.0)  # 0, Inf and NaN are exact
        sign, limit = (1, _RANGE.max) if self.overflows else (-1, _RANGE.tiny)
        sums = logs.mul_(sign).cumsum(axis)
        rise = sums - sums.cummin(axis).values.clamp_(max=0)  # of the worst run that ends here
        return rise.cummax(axis).values > sign * math.log(limit)
