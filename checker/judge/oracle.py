"""The reference's exact output for one input, and how far other outputs lie from it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedserve.models.base.precision import STORAGE_TYPES, Level, derived_precision

from .approximations import Approximation, approximating
from .arithmetic import (
    Arithmetic,
    Change,
    ResultChange,
    copies,
    map_floats,
    round_to,
    truncate_to_tf32,
)
from .cudnn import cudnn_in_float32
from .long_products import LeavingTheRange
from .outputs import SharedRuns, tensors_in
from .selection import Selector
from .twins import Twins

REDUCED_LEVELS = ("tf32", *STORAGE_TYPES)

Inputs = tuple[Any, ...]  # the arguments of `forward`: tensors, and perhaps plain values
# Called before each run of the reference on a slice. It may raise, to abandon the comparison.
Pause = Callable[[], None]


class Distance(NamedTuple):
    norm: float
    worst: float

    def __or__(self, other: "Distance") -> "Distance":
        return Distance(max(self.norm, other.norm), max(self.worst, other.worst))

    def times(self, factor: float) -> "Distance":
        return Distance(self.norm * factor, self.worst * factor)

    def within(self, limit: "Distance") -> bool:
        return self.norm <= limit.norm and self.worst <= limit.worst


class Method(NamedTuple):
    """How the exact output is worked out."""

    dtype: torch.dtype = torch.float64
    rows: int | None = None  # samples to run at once; None if the batch must stay whole
    output_batch_axis: int = 0

    def slices(self, inputs: Inputs) -> list[Inputs]:
        if self.rows is None:
            return [inputs]
        return [
            take_rows(inputs, start, self.rows)
            for start in range(0, len(next(tensors_in(inputs))), self.rows)
        ]


def take_rows(inputs: Inputs, start: int, count: int) -> Inputs:
    return tuple(x[start : start + count] if isinstance(x, Tensor) else x for x in inputs)


class Oracle:
    """Of one output, in slices of the batch.

    Measures cover the elements that are finite on both sides. Integers and booleans are kept as
    int64, which float64 could not hold.
    """

    def __init__(
        self,
        reference: nn.Module,
        inputs: Inputs,
        method: Method,
        twins: Twins | None = None,
        pause: Pause | None = None,
        name: str | None = None,
        shared: SharedRuns | None = None,
        approximations: Sequence[Approximation] = (),
        is_strict: bool = False,
    ) -> None:
        self.method, self._approximations, self._is_strict = method, approximations, is_strict
        self._reference, self._pause = reference, pause or (lambda: None)
        self._name, self._shared = name, shared or SharedRuns()
        self._exact = (twins or Twins()).of(reference, method.dtype)
        self.inputs = method.slices(inputs)
        self.resizes: list[int] = []  # by how many elements other runs' outputs differed in size
        self._unordered_axis: int | None = None
        self.want: list[Tensor] = []
        selector = self._shared.selector
        self.want = list(self.run(selector=selector, key="exact"))
        self.name = name or self._shared.names[0]
        self.selects, self.ties_are_free = selector.ran, selector.ties_are_free
        self.reads_bits, self.convolves = self._shared.reads_bits, self._shared.convolves
        self.has_long_products = self._shared.has_long_products
        self._unordered_axis = selector.unordered_axis(self.want[-1])
        self.want = list(map(self._in_order, self.want))
        self.shape = list(self.want[0].shape)
        if len(self.want) > 1:
            axis = method.output_batch_axis
            self.shape[axis] = sum(part.shape[axis] for part in self.want)
        self.size = measure(self.want)
        self.count = count_finite(self.want)
        total = float(sum(finite(part).sum(dtype=torch.float64) for part in self.want))
        self.spread = measure(part - total / max(self.count, 1) for part in self.want).norm

    def run(
        self,
        inputs: Change = lambda x: x,
        convolution: Change | None = None,
        product: Change | None = None,
        result: ResultChange | None = None,
        instead: Iterable[Inputs] | None = None,
        summand: Change | None = None,
        selector: Selector | None = None,
        key: str | None = None,
    ) -> Iterator[Tensor]:
        """The reference at high precision, after changes to its inputs and to its arithmetic.

        `key` names a run that is the same for every output.
        """
        dtype = self.method.dtype

        def own_copy(x: Tensor) -> Tensor:
            changed = inputs(x)
            return changed.to(dtype, copy=changed is x)

        def call(part: Inputs) -> object:
            arguments = map_floats(part, own_copy)
            arithmetic = Arithmetic(dtype, convolution, product, result, summand, selector)
            with arithmetic, approximating(self._approximations):
                outputs = self._exact(*arguments)
            self._shared.reads_bits |= arithmetic.reads_bits
            self._shared.convolves |= arithmetic.convolves
            self._shared.has_long_products |= arithmetic.has_long_products
            return outputs

        for output in self._outputs(call, instead, key):
            yield output.to(dtype if output.is_floating_point() else torch.int64)
            del output

    def run_eagerly(
        self, instead: Iterable[Inputs] | None = None, key: str | None = None
    ) -> Iterator[Tensor]:
        """The reference as it is, at its own precision."""
        how = self._approximations, self._is_strict
        return self._outputs(lambda part: run_eagerly(self._reference, part, *how), instead, key)

    def run_truncating(
        self, instead: Iterable[Inputs] | None = None, key: str | None = None
    ) -> Iterator[Tensor]:
        """As with Triton's `tl.dot`, whose TF32 cuts its operands off and does not round them."""
        cut = truncate_to_tf32
        return self.run(convolution=cut, product=cut, instead=instead, key=key)

    def run_at(
        self, level: Level, instead: Iterable[Inputs] | None = None, key: str | None = None
    ) -> Iterator[Tensor]:
        """The reference as a kernel of a reduced precision would round it."""
        rounding = functools.partial(round_to, level)
        if level in STORAGE_TYPES:
            noise = derived_precision(level).result_jitter
            results = ResultChange(lambda y, _: rounding(y), noise, before_bias=rounding)
            return self.run(rounding, rounding, rounding, results, instead, key=key)
        return self.run(convolution=rounding, product=rounding, instead=instead, key=key)

    def run_leaving_the_range(self, overflows: bool, parts: Iterable[Inputs]) -> Iterator[Tensor]:
        for part in parts:
            with LeavingTheRange(overflows):
                output = next(self.run(instead=[part]))
            yield output

    def narrow_runs(self, level: Level, part: Inputs) -> Iterator[Tensor]:
        """One slice's output in each narrow arithmetic that a kernel may use."""
        yield next(self.run_eagerly([part]))
        if level in REDUCED_LEVELS:
            yield next(self.run_at(level, [part]))
            yield next(self.run_truncating([part]))
        if self.has_long_products:
            yield from self.run_leaving_the_range(True, [part])
            yield from self.run_leaving_the_range(False, [part])

    def split(self, output: Tensor) -> Iterable[Tensor]:
        _, rows, axis = self.method
        parts = output.split(rows, axis) if rows and len(self.inputs) > 1 else (output,)
        return map(self._in_order, parts)

    def whole(self, parts: Iterable[Tensor] | None = None) -> Tensor:
        slices = list(self.want if parts is None else parts)
        return torch.cat(slices, self.method.output_batch_axis) if len(slices) > 1 else slices[0]

    def distance(self, parts: Iterable[Tensor]) -> Distance:
        pairs = zip(parts, self.want, strict=True)
        return measure(part.to(want.dtype) - want for part, want in pairs)

    def _outputs(
        self, call: Callable[[Inputs], object], instead: Iterable[Inputs] | None, key: str | None
    ) -> Iterator[Tensor]:
        for index, part in enumerate(instead or self.inputs):
            self._pause()
            run = functools.partial(call, part)
            yield self._comparable(self._shared.output(self._name, key and (key, index), run))

    def _comparable(self, output: Tensor) -> Tensor:
        """Where values decide the output's size, a run of another size excuses no element."""
        if len(self.want) == 1 and output.shape != self.want[0].shape:
            self.resizes.append(abs(output.numel() - self.want[0].numel()))
            return self.want[0].to(output.dtype, copy=True)
        return self._in_order(output)

    def _in_order(self, output: Tensor) -> Tensor:
        axis = self._unordered_axis
        return output if axis is None else output.sort(axis).values


def run_eagerly(
    reference: nn.Module, inputs: Inputs, approximations: Sequence[Approximation], is_strict: bool
) -> object:
    with cudnn_in_float32(is_strict), approximating(approximations):
        return reference(*copies(inputs))


def finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def count_finite(parts: Iterable[Tensor]) -> int:
    return int(sum(part.isfinite().count_nonzero() for part in parts))


def measure(parts: Iterable[Tensor]) -> Distance:
    """It waits for the device only once, as each wait is long on a card that jobs share."""
    figures = []
    for part in (finite(x) if x.is_floating_point() else x.double() for x in parts):
        if part.numel():
            norm = torch.linalg.vector_norm(part, dtype=torch.float64)
            figures.append(torch.stack([norm, *part.aminmax()]))
    rows = torch.stack(figures).abs_().tolist() if figures else [[0.0, 0.0]]
    norm, worst = math.hypot(*(row[0] for row in rows)), max(max(row[1:]) for row in rows)
    # Past 1e154 the squares overflow, and the greatest value is nearly all of the norm.
    return Distance(norm if norm < math.inf else worst, worst)
