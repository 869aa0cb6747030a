"""How a binary tensor is stored, and its conversion to the type that its model takes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from fusedserve.models.signature import WireType

from ..errors import BadRequest, Unprocessable, quote
from .dtypes import HALF_TYPES, TYPES, Storage

MAX_AXES = 32
OVERFLOW = "The input holds a finite value that is too large for {}."


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: Storage
    fortran_order: bool = False
    wanted: WireType = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_native(self) -> bool:
        """Whether the bytes are already what the model takes."""
        wanted = TYPES[self.wanted].storage
        is_same_kind = isinstance(self.dtype, np.dtype) == isinstance(wanted, np.dtype)
        return is_same_kind and self.dtype == wanted and not self.fortran_order

    @property
    def scratch_bytes(self) -> int:
        """For the bytes as they arrive, and for `convert`."""
        if self.is_native:
            return 0
        widened = 4 * isinstance(self.dtype, torch.dtype)
        per_value = 0 if self.wanted == "float32" else widened + store_bytes(self.wanted)
        return self.nbytes + per_value * math.prod(self.shape)

    def convert(self, raw: np.ndarray, target: np.ndarray) -> None:
        """Write the bytes in `raw` to `target`, which `array_in` has made."""
        if isinstance(self.dtype, torch.dtype):
            source = torch.from_numpy(raw).view(self.dtype).view(target.shape)
            if self.wanted == "float32":
                torch.from_numpy(target).copy_(source)
            else:
                store(source.float().numpy(), target, self.wanted)
            return
        order: Literal["C", "F"] = "F" if self.fortran_order else "C"
        store(raw.view(self.dtype).reshape(target.shape, order=order), target, self.wanted)


def store_bytes(dtype: WireType) -> int:
    """What `store` needs for each value."""
    return 1 + 4 * (dtype in HALF_TYPES)


def store(values: np.ndarray, target: np.ndarray, dtype: WireType) -> None:
    """Convert, but never change a value by more than rounding it."""
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            if dtype in HALF_TYPES:
                _store_half(np.require(values, np.float32, "W"), target, getattr(torch, dtype))
                return
            np.copyto(target, values, casting="unsafe")
    except FloatingPointError:
        raise Unprocessable(OVERFLOW.format(dtype)) from None
    if target.dtype.kind != "f" and not np.array_equal(target, values):
        expected = "only 0 and 1" if target.dtype.kind == "b" else _whole_numbers(target.dtype)
        raise Unprocessable(f"The model takes {target.dtype} for this input; expected {expected}.")


def _whole_numbers(dtype: np.dtype) -> str:
    limits = np.iinfo(dtype)
    span = "of 64 bits" if limits.bits == 64 else f"from {limits.min} to {limits.max}"
    return f"whole numbers {span}"


def _store_half(values: np.ndarray, target: np.ndarray, dtype: torch.dtype) -> None:
    """With torch, which has bfloat16, and converts to float16 many times as fast as NumPy."""
    rounded = torch.from_numpy(target).view(dtype).copy_(torch.from_numpy(values))
    is_finite = not target.size or all(map(math.isfinite, rounded.aminmax()))
    if not is_finite:
        bits = target.view(np.uint16)
        infinity = int(torch.tensor(math.inf, dtype=dtype).view(torch.int16))
        infinite = np.count_nonzero(bits == infinity) + np.count_nonzero(bits == infinity | 0x8000)
        if infinite > np.count_nonzero(np.isinf(values)):
            raise FloatingPointError


def checked_shape(shape: object) -> tuple[int, ...]:
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > MAX_AXES
        or not all(type(size) is int and 0 <= size < 2**63 for size in shape)
    ):
        raise BadRequest(f"The shape {quote(shape)} is not a list of non-negative 64-bit integers.")
    return tuple(shape)
