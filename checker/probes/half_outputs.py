"""Float16 keeps as many bits as TF32, so beside a convolution only its values give it away."""

import torch
from torch import Tensor

from fusedserve.models.base.precision import LEVELS, STORAGE_TYPES, Level

from ..cases.case import Case
from ..cases.running import outputs_of
from ..evidence import Evidence
from ..judge.pieces import is_huge, sample
from ..report import Finding, Kind
from ..study import Study
from ..subject.candidate import Candidate
from ..subject.mismatch import its_output
from .ill_conditioned import misses_float32
from .shrinking import Shown

_LEAST_ROUNDED = 8  # distinct values. One float32 in 8,192 is a float16 by chance


def probe(study: Study, candidate: Candidate) -> Evidence:
    allowed = LEVELS.index(study.standard.precision.level)
    sizes = study.sizes
    # Some kernels turn to a half type only where the input is large.
    has_room = not is_huge(sizes.work({}))
    for changes in (sizes.working(), {}) if sizes.working() and has_room else (sizes.working(),):
        case = study.case(candidate, study.style, changes)
        levels = {name: _coarsest_level(output) for name, output in candidate.run(case).items()}
        for name, level in levels.items():
            if level and LEVELS.index(level) > allowed:
                _require_float32(study, candidate, case._replace(output=name), level)
    return Evidence()


def _require_float32(study: Study, candidate: Candidate, case: Case, level: Level) -> None:
    assert case.output
    wanted = outputs_of(study.reference, case.inputs)
    if not wanted or _coarsest_level(wanted[case.output]):  # it rounds too, or gives whole numbers
        return
    kind = str(STORAGE_TYPES[level]).removeprefix("torch.")
    message = f"{its_output(case.output)} holds only {kind} values, and the reference's does not."

    def fault(part: Case) -> str | None:
        is_rounded = _coarsest_level(candidate.call(part)) == level
        return message if is_rounded and misses_float32(study, candidate, part) else None

    candidate.expect(case)  # or it is simply wrong
    if fault(case):
        finding = Finding(Kind.REDUCED_PRECISION, message, case.about, precision=level)
        raise Shown(finding, case, candidate.weights, fault)


def _coarsest_level(output: Tensor) -> Level | None:
    """Of the half types that hold all of its values, if there are enough of those to tell."""
    if output.dtype not in (torch.float32, torch.float64):
        return None
    values = sample(output)
    values = values[values.isfinite()]
    for level, dtype in reversed(STORAGE_TYPES.items()):
        if values.to(dtype).double().equal(values):
            return level if len(values.unique()) >= _LEAST_ROUNDED else None
    return None
