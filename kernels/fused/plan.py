"""Work out a call's buffers and launches once per shape, so that a call has little to do.

At batch 1 the kernels take 10 to 100 microseconds, and working this out takes longer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import InputTooLarge, dense
from .hopper.kernel import CudaKernel
from .launch import INTERPRETED, Constants, Kernel, Launcher, cdiv
from .tuning import SMALL_BATCH_ROWS

_INPUT, _OUTPUT, _SCRATCH = range(3)
_ALIGNMENT = 256
_REMEMBERED_SHAPES = 256
_LARGEST_COUNT = 2**31 - 2**12  # leaves room for the spare cells of a last tile


class Buffer(NamedTuple):
    """Stands for a tensor that exists only during a call."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    allocation: int
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Argument = Buffer | Tensor | int | float  # a Tensor must be dense, and outlive the plan's calls


class Launch(NamedTuple):
    kernel: Kernel | CudaKernel
    programs: int
    arguments: tuple[Argument, ...]
    constants: Constants


class Plan:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.input = Buffer(shape, dtype, _INPUT)
        self.launches: list[Launch] = []
        self._output_shape: tuple[int, ...] = ()
        self.scratch_bytes = 0
        self._refusal: str | None = None

    def refuse(self, reason: str) -> None:
        """When it is run, so that the memory of any shape can still be worked out."""
        self._refusal = self._refusal or reason

    def require_32_bit_counts(self, *counts: int) -> None:
        if max(counts) > _LARGEST_COUNT:
            height, width = self.input.shape[-2:]
            self.refuse(
                f"A plane of {height} x {width} pixels is too large for the triton backend, which "
                "counts them in 32 bits; use the cuda backend."
            )

    def output(self, *shape: int) -> Buffer:
        self._output_shape = shape
        return Buffer(shape, self.input.dtype, _OUTPUT)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        buffer = Buffer(shape, dtype, _SCRATCH, self.scratch_bytes)
        self.scratch_bytes += cdiv(buffer.nbytes, _ALIGNMENT) * _ALIGNMENT
        return buffer

    def launch(
        self, kernel: Kernel | CudaKernel, programs: int, *arguments: Argument, **constants: Any
    ) -> None:
        """With no programs it is only compiled, to be ready for the shapes that need it."""
        if programs > _LARGEST_COUNT:
            self.refuse(
                f"An input of shape {self.input.shape} is too large for one launch of the triton "
                "backend; use a smaller batch."
            )
        self.launches.append(Launch(kernel, programs, arguments, constants))

    def run(self, x: Tensor) -> Tensor:
        """On the current device and stream."""
        if self._refusal:
            raise InputTooLarge(self._refusal)
        x = dense(x)
        out = x.new_empty(self._output_shape)
        scratch = x.new_empty(self.scratch_bytes // 4, dtype=torch.float32)
        if INTERPRETED:
            # The interpreter truncates to bfloat16, where a GPU rounds.
            widens = out.dtype == torch.bfloat16 and isinstance(self.launches[-1].kernel, Kernel)
            wide = out.float() if widens else out
            self._interpret((x, wide.fill_(math.nan), scratch.fill_(math.nan)))
            return out.copy_(wide)
        addresses = (x.data_ptr(), out.data_ptr(), scratch.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(x.get_device())
        for launcher, fixed, buffers in self._bound:
            values = fixed.copy()
            for index, allocation, offset in buffers:
                values[index] = addresses[allocation] + offset
            launcher(stream, values)
        return out

    @functools.cached_property
    def _bound(self) -> list[tuple[Launcher, list[object], list[tuple[int, int, int]]]]:
        bound: list[Any] = [
            (
                kernel.launcher(programs, arguments, constants),
                [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments],
                [(i, *a[2:]) for i, a in enumerate(arguments) if isinstance(a, Buffer)],
            )
            for kernel, programs, arguments, constants in self.launches
        ]
        return [each for each, launch in zip(bound, self.launches, strict=True) if launch.programs]

    def _interpret(self, allocations: tuple[Tensor, ...]) -> None:
        def resolve(argument: Argument) -> object:
            if not isinstance(argument, Buffer):
                return argument
            if argument.allocation != _SCRATCH:
                return allocations[argument.allocation]
            raw = allocations[_SCRATCH].view(torch.uint8)
            return raw.narrow(0, argument.offset, argument.nbytes).view(argument.dtype)

        for kernel, programs, arguments, constants in self.launches:
            kernel.interpret(programs, list(map(resolve, arguments)), constants)


class Planned:
    """A forward function. `describe` adds to a plan its output, its scratch and its launches."""

    def __init__(self, describe: Callable[[Plan], None], dtype: torch.dtype) -> None:
        def plan_for(shape: tuple[int, ...]) -> Plan:
            plan = Plan(tuple(shape), dtype)
            describe(plan)
            return plan

        self.new_plan = plan_for
        self._plan_for = functools.lru_cache(_REMEMBERED_SHAPES)(plan_for)

    def __call__(self, x: Tensor) -> Tensor:
        return self._plan_for(x.shape).run(x)

    def scratch_bytes(self, shape: tuple[int, ...]) -> int:
        """For each sample, the most that it takes in a batch of any size. Then times the batch."""
        # Small batches pay more for alignment, and a GEMM's large ones for their screen.
        plans = [self.new_plan((rows, *shape[1:])) for rows in (1, SMALL_BATCH_ROWS + 1)]
        each = max(cdiv(plan.scratch_bytes, plan.input.shape[0]) for plan in plans)
        dense_copy = plans[0].input.nbytes
        return shape[0] * (each + _ALIGNMENT + dense_copy)
