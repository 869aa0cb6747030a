"""The ways in which one output can differ from the reference's, in words."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fusedserve.models.base.precision import LEVELS, STORAGE_TYPES
from fusedserve.models.base.reference import show
from fusedserve.models.signature import OUTPUT

from ..cases.case import Case
from ..judge.comparison import Comparison, Judge, form_of
from ..report import Failure, Finding, Kind


class Mismatch(Failure):
    """The candidate's values are not the reference's. `case` is narrowed to where they differ."""

    def __init__(
        self,
        case: Case,
        got: Tensor,
        judge: Judge,
        result: Comparison,
        faults: list[Tensor] | None = None,
    ) -> None:
        figures = (result.relative_error, result.tolerance, result.max_abs_error)
        message = _in_rows(case, _explain(got, judge, result, faults))
        super().__init__(Finding(Kind.WRONG, message, case.about, *figures))
        self.case, self.got, self.judge = case, got, judge

    def caused_by(self, kind: Kind, cause: str) -> Finding:
        return replace(self.finding, kind=kind, message=f"{cause} {self.finding.message}")


def require_form(case: Case, got: Tensor, judge: Judge) -> Tensor:
    """Raises a Failure unless it has the shape, the type and the device of the reference's.

    A half type in place of a wider one is a matter of precision, and is widened if that is allowed.
    """
    if (form := form_of(got)) == judge.form:
        return got
    ours, theirs = (f"{show(each[0])} {each[1]} on {each[2]}" for each in (form, judge.form))
    message = f"{its_output(judge.oracle.name)} is {ours}, and the reference's {theirs}."
    finding = Finding(Kind.WRONG, _in_rows(case, message), case.about)
    level = next((level for level, dtype in STORAGE_TYPES.items() if dtype == got.dtype), None)
    if level and form[::2] == judge.form[::2] and judge.dtype in (torch.float32, torch.float64):
        if LEVELS.index(judge.level) >= LEVELS.index(level):
            return got.to(judge.dtype)
        finding = replace(finding, kind=Kind.REDUCED_PRECISION, precision=level)
    raise Failure(finding)


def its_output(name: str) -> str:
    return "Its output" if name == OUTPUT else f"Its output {name!r}"


def _in_rows(case: Case, message: str) -> str:
    if case.rows is None:
        return message
    return f"{message} That is of samples {case.rows.start} to {case.rows.stop - 1} alone."


def _explain(got: Tensor, judge: Judge, result: Comparison, faults: list[Tensor] | None) -> str:
    name = judge.oracle.name
    it = "It" if name == OUTPUT else its_output(name)
    want, got = judge.oracle.whole(), judge.oracle.whole(judge.oracle.split(got))
    errors = (got.to(want.dtype) - want).double().abs_()
    if faults is None:
        errors.nan_to_num_(0.0, 0.0, 0.0)
        start = (
            f"{it} differs from the reference by {result.relative_error:.3g} of the output's "
            f"spread (tolerance {result.tolerance:.3g})"
        )
        if result.relative_error <= result.tolerance:
            start = f"{it} is within the tolerance as a whole, but its worst value is too far off"
    else:
        wrong = judge.oracle.whole(faults)
        errors.nan_to_num_(math.inf).masked_fill_(~wrong, -1)
        count = f"{int(wrong.sum()):,} of {wrong.numel():,} outputs"
        start = f"{it} differs from the reference in {count}, by more than rounding explains"
        if not math.isfinite(result.relative_error):
            classes = "finite, NaN, inf or -inf"
            start = f"{it} and the reference disagree on whether {count} are {classes}"
    flat = int(errors.reshape(-1).argmax())
    index: list[int] = []
    for size in reversed(want.shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    values = (float(tensor[tuple(index)]) for tensor in (got, want))
    return "{}: {}{} is {:.7g}, expected {:.7g}.".format(start, name, index or "", *values)
