"""Judge an output against the reference. docs/verification.md gives the reasoning."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fusedserve.models.base.precision import (
    STORAGE_TYPES,
    ULP,
    WORST_OVER_RMS,
    Precision,
)

from .arithmetic import ResultChange, jitter, round_to_tf32
from .elementwise import Elementwise
from .nonfinite import misplaced
from .oracle import REDUCED_LEVELS, Distance, Inputs, Oracle, Pause, count_finite, finite, measure
from .outputs import Outputs, SharedRuns, tensors_in
from .pieces import elements, flat_pieces, is_huge
from .selection import Selector
from .standard import Standard
from .twins import Twins

Form = tuple[tuple[int, ...], torch.dtype, torch.device]

_ULPS = 8 * ULP
_FLOAT64_CANCELLATION = 1e-15  # even there, GELU's 1 + erf(x) is zero below -8.3
_EAGER_VARIES = 1.25  # its own error in a half type, with the batch and the library's algorithm
INFORMATIVE_MARGIN = 10
_SMALL_CASE_ELEMENTS = 2**22
_FEW_OUTPUTS = 16
_DOMINATED = 16  # the spread over that of the ordinary outputs, when huge ones make it
_MOVING_SHARE = 0.01


@dataclass(frozen=True)
class Comparison:
    passed: bool
    informative: bool
    max_abs_error: float
    relative_error: float  # like `tolerance`, a share of the spread of the reference's output
    tolerance: float


class Judge:
    """Knows the reference's output for one input, and how far a right output may lie from it."""

    @torch.no_grad()
    def __init__(
        self,
        standard: Standard,
        reference: nn.Module,
        x: Tensor | Inputs,
        second: Inputs | None = None,
        twins: Twins | None = None,
        pause: Pause | None = None,
        name: str | None = None,
        shared: SharedRuns | None = None,
    ) -> None:
        """`second` is another input of the same kind, to see whether the output depends on it.

        `name` picks the output, and is by default the first.
        """
        inputs = (x,) if isinstance(x, Tensor) else x
        tensors = list(tensors_in(inputs))
        self._precision = precision = standard.precision
        method = standard.method(reference, inputs, name)
        self.level, formulas = precision.level, standard.approximations
        self.oracle = oracle = Oracle(
            reference, inputs, method, twins, pause, name, shared, formulas, self.level == "strict"
        )
        exact = (replace(standard, approximations=()), reference, x, second, twins, pause, name)
        self._without_formulas = functools.partial(Judge, *exact) if formulas else None
        self._generator = torch.Generator(tensors[0].device).manual_seed(0x5EED)
        # Large cases average their own luck out. Small ones need more draws, and can afford them.
        self._draws = 16 if elements(tensors) + oracle.count < _SMALL_CASE_ELEMENTS else 2

        eager = list(oracle.run_eagerly(key="eager"))
        self.dtype: torch.dtype = eager[0].dtype
        self.form: Form = (tuple(oracle.shape), self.dtype, oracle.want[0].device)
        self._limit = Distance(0.0, 0.0)  # integers and booleans are right or wrong
        if self.dtype.is_floating_point:
            eager_error = oracle.distance(eager)
            eager.clear()
            if standard.is_built_in and self.dtype in STORAGE_TYPES.values():
                ulps = measure(_ulps(want, self.dtype) for want in oracle.want)
                self._limit = eager_error.times(_EAGER_VARIES) | ulps
            else:
                self._limit = eager_error.times(4) | _promise(precision, oracle)
        del eager
        self._elementwise = Elementwise(
            oracle, precision, self.dtype if standard.is_built_in else None
        )
        self._moved = 0  # outputs, counted only where huge ones hide the others' movement

        # A few outputs can land close together by chance, so small ones get several second inputs.
        count = min(self._draws, 4) if oracle.count < _FEW_OUTPUTS and not second else 1
        known = len(oracle.resizes)
        runs = (oracle.run(instead=self._second(second), key=f"second {n}") for n in range(count))
        moves = [oracle.distance(self._counting_moves(run)).norm for run in runs]
        self._movement = math.hypot(*moves) / math.sqrt(count)
        if oracle.resizes[known:]:
            self._movement, oracle.resizes = math.inf, oracle.resizes[:known]
        # The last bits of a computed float are all rounding, which excuses any integers at all.
        if oracle.reads_bits and not self.dtype.is_floating_point:
            noise = oracle.distance(self._jittered()).norm
            if self._movement <= INFORMATIVE_MARGIN * noise:
                self._movement, self._moved = 0.0, 0

    def compare(self, got: Tensor) -> Comparison:
        return self.locate(got)[0]

    @torch.no_grad()
    def locate(
        self, got: Tensor, draws: int | None = None
    ) -> tuple[Comparison, list[Tensor] | None]:
        """Also gives each slice's wrong outputs, unless it is their sum that fails."""
        found = self._locate(got, draws)
        # A kernel may use its own formula at some sizes, and PyTorch's at others.
        if not found[0].passed and self._without_formulas:
            other = self._without_formulas().locate(got, draws)
            return other if other[0].passed else found
        return found

    def _locate(self, got: Tensor, draws: int | None) -> tuple[Comparison, list[Tensor] | None]:
        oracle, limit, each = self.oracle, self._limit, self._elementwise
        error, faults = Distance(math.inf, math.inf), None
        flat = oracle.spread <= _ULPS * oracle.size.norm
        unit = (oracle.size.norm or 1.0) if flat else oracle.spread
        fits = list(got.shape) == oracle.shape
        if fits and not self.dtype.is_floating_point:
            faults = _if_any(each.unexplained(got))
            error = self._error_at(got, faults) if faults else limit
        elif fits and not (faults := _if_any(misplaced(oracle, self._precision, got))):
            error = oracle.distance(oracle.split(got))
            if oracle.ties_are_free and not error.within(limit):
                limit |= oracle.distance(oracle.run(selector=Selector(self._generator))).times(4)
            # Near a tie, one rounding flips an output and the next does not: look at several.
            for _ in range(self._draws if draws is None else draws):
                if error.within(limit):
                    break
                limit |= oracle.distance(self._jittered())
            if error.within(limit) and (faults := _if_any(each.unexplained(got))):
                worst, unit = self._error_at(got, faults).worst, each.scale or 1.0
                return Comparison(False, True, worst, worst / unit, each.floor / unit), faults
        passed = not faults and error.within(limit)
        informative = self._movement > INFORMATIVE_MARGIN * limit.norm or self._moved > min(
            _MOVING_SHARE * oracle.count, _FEW_OUTPUTS
        )
        if passed and informative:  # an output that was excused for overflowing shows nothing
            informative = 2 * count_finite(oracle.split(got)) > oracle.count
        figures = (error.worst, error.norm / unit, limit.norm / unit)
        return Comparison(passed, informative, *figures), faults

    @torch.no_grad()
    def excuses_size(self, got: Tensor) -> bool:
        """Whether values decide the output's size, and rounding changes it by about as much."""
        oracle = self.oracle
        if got.dim() != len(oracle.shape) or list(got.shape) == oracle.shape:
            return False
        apart = abs(got.numel() - math.prod(oracle.shape))
        for draw in range(self._draws if len(oracle.inputs) == 1 else 0):
            self._elementwise.noisy(oracle.inputs[0], draw, Selector())
            if 0 < apart <= 4 * max(oracle.resizes, default=0):
                return True
        return False

    def lost_nans(self, got: Tensor) -> int:
        """The finite outputs that are NaN in the reference, at each of its precisions."""
        oracle, count = self.oracle, 0
        for inputs, want, part in zip(oracle.inputs, oracle.want, oracle.split(got), strict=True):
            lost = want.isnan() & part.isfinite()
            if lost.any():
                runs = oracle.narrow_runs(self._precision.level, inputs)
                count += int((lost & ~torch.stack([y.isfinite() for y in runs]).all(0)).sum())
        return count

    def _error_at(self, got: Tensor, places: list[Tensor]) -> Distance:
        slices = zip(self.oracle.split(got), self.oracle.want, places, strict=True)
        return measure(part[at].to(want.dtype) - want[at] for part, want, at in slices)

    def _counting_moves(self, parts: Iterator[Tensor]) -> Iterator[Tensor]:
        each = self._elementwise
        for want in self.oracle.want:
            part = next(parts)
            if each.rms > _DOMINATED * each.scale and part.shape == want.shape:
                self._moved += int(each.beyond(part, want, INFORMATIVE_MARGIN**2).count_nonzero())
            yield part

    def _jittered(self) -> Iterator[Tensor]:
        precision = self._precision

        def noise(size: float) -> functools.partial[Tensor]:
            return functools.partial(jitter, size=size, generator=self._generator)

        convolution = noise(max(precision.jitter, precision.convolution_jitter))
        if not precision.result_jitter:
            return self.oracle.run(convolution=convolution, product=noise(precision.jitter))
        inputs = noise(0.0 if self.oracle.reads_bits else precision.result_jitter)
        after = ResultChange(lambda y, size: noise(size)(y), precision.result_jitter)
        selector = Selector(self._generator)
        return self.oracle.run(
            inputs, convolution, noise(precision.jitter), after, selector=selector
        )

    def _second(self, given: Inputs | None) -> Iterator[Inputs]:
        if given:
            yield from self.oracle.method.slices(given)
            return
        for part in self.oracle.inputs:
            yield tuple(
                _lookalike(x, self._generator) if isinstance(x, Tensor) else x for x in part
            )


def judges(
    standard: Standard,
    reference: nn.Module,
    x: Tensor | Inputs,
    second: Inputs | None = None,
    twins: Twins | None = None,
    pause: Pause | None = None,
) -> Iterator[Judge]:
    """One for each output, in the model's order."""
    shared = SharedRuns()
    judge = functools.partial(Judge, standard, reference, x, second, twins or Twins(), pause)
    yield judge(None, shared)
    for name in shared.names[1:]:
        yield judge(name, shared)


def compare(
    standard: Standard,
    reference: nn.Module,
    x: Tensor | Inputs,
    got: Tensor | Sequence[Tensor],
    pause: Pause | None = None,
) -> Comparison:
    """`got` is all of the outputs, in the model's order."""
    outputs = (got,) if isinstance(got, Tensor) else got
    each = judges(standard, reference, x, pause=pause)
    return worst_of([judge.compare(output) for judge, output in zip(each, outputs, strict=True)])


def worst_of(comparisons: Sequence[Comparison]) -> Comparison:
    """Of several outputs or slices. All must pass; the one nearest its tolerance gives figures."""

    def badness(each: Comparison) -> tuple[bool, float, bool]:
        share = each.relative_error / (each.tolerance or math.ulp(0))
        return not each.passed, share, each.informative

    return replace(
        max(comparisons, key=badness),
        informative=any(each.informative for each in comparisons),
        max_abs_error=max(each.max_abs_error for each in comparisons),
    )


def passes_allclose(got: object, want: object) -> bool:
    """KernelBench's test, which is reported beside ours. A huge `want` may wait on the CPU."""
    try:
        ours, theirs = Outputs.of(got), Outputs.of(want)
    except TypeError:
        return False
    return ours.keys() == theirs.keys() and all(
        form_of(ours[name])[:2] == form_of(wanted)[:2]
        and ours[name].layout == wanted.layout
        and (ours[name].device == wanted.device or is_huge(elements([theirs])))
        and all(
            torch.allclose(a.to(b.device), b, rtol=1e-4, atol=1e-4)
            for a, b in zip(flat_pieces(wanted), flat_pieces(ours[name]), strict=True)
        )
        for name, wanted in theirs.items()
    )


def form_of(output: Tensor) -> Form:
    return tuple(output.shape), output.dtype, output.device


def _promise(precision: Precision, oracle: Oracle) -> Distance:
    norm = precision.spread_share * oracle.spread
    limit = Distance(norm, WORST_OVER_RMS * norm / math.sqrt(max(oracle.count, 1)))
    limit |= oracle.size.times(_ULPS)
    limit |= Distance(math.sqrt(oracle.count), 1.0).times(_FLOAT64_CANCELLATION)
    if precision.tf32_operands and oracle.convolves:
        limit |= oracle.distance(oracle.run(convolution=round_to_tf32, key="tf32")).times(4)
    if oracle.has_long_products:
        limit |= oracle.distance(oracle.run_leaving_the_range(False, oracle.inputs)).times(2)
    if precision.level in REDUCED_LEVELS:
        limit |= oracle.distance(oracle.run_at(precision.level, key="level")).times(4)
        limit |= oracle.distance(oracle.run_truncating(key="truncating")).times(2)
    return limit


def _ulps(want: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between each value and the next of that type."""
    kind = torch.finfo(dtype)
    return want.abs().clamp_(min=kind.tiny).log2_().floor_().exp2_().mul_(kind.eps)


def _if_any(masks: Iterable[Tensor]) -> list[Tensor] | None:
    found = list(masks)
    return found if torch.stack([mask.any() for mask in found]).any() else None


def _lookalike(x: Tensor, generator: torch.Generator) -> Tensor:
    """Another input with the same mean and deviation, or for integers the same values."""
    if not x.is_floating_point():
        return x.roll(1 + x.numel() // 2)
    values = finite(x)
    unit = float(values.abs().max()) or 1.0
    std, mean = map(float, torch.std_mean(values.div_(unit), correction=0))
    return values.normal_(mean, std or 1.0, generator=generator).mul_(unit)
