"""Tell float32's own rounding, in a case that magnifies it, from a narrower type's.

A sequential sum of equal terms rounds the same way each time, and a one-pass variance of nearly
equal values cancels. Either can be as far off as float16, but only in such a case.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.overrides import TorchFunctionMode

from fusedserve.models.base.precision import derived_precision
from fusedserve.models.base.reference import show

from ..cases.case import Case
from ..judge.arithmetic import copies
from ..judge.comparison import Comparison
from ..judge.cudnn import cudnn_in_float32
from ..study import Study
from ..subject.candidate import Candidate

_MARGIN = 3  # under the tolerance
_SUMS = re.compile("sum|mean|var|std|norm|softmax|attention|avg_pool|entropy|loss|kl_div")


def is_exact_elsewhere(study: Study, candidate: Candidate, case: Case) -> bool:
    """Whether it is as exact as float32 in an informative case of the same sizes."""
    results = _beside_float32(study, candidate, plain_like(study, candidate, case))
    return any(result.informative for result in results) and all(
        result.passed and _MARGIN * result.relative_error <= result.tolerance for result in results
    )


def misses_float32(study: Study, candidate: Candidate, case: Case) -> bool:
    return not all(result.passed for result in _beside_float32(study, candidate, case))


@cudnn_in_float32()
def _beside_float32(study: Study, candidate: Candidate, case: Case) -> list[Comparison]:
    strict = replace(study.standard, precision=derived_precision(exact_operands=True))
    return [part.judge.compare(part.got) for part in candidate.parts(case, strict)]


def plain_like(study: Study, candidate: Candidate, case: Case) -> Case:
    """An informative case of the same sizes, whose weights it loads."""
    candidate.load(study.weights)
    shapes = tuple(tuple(case.inputs[i].shape) for i in study.maker.positions)
    about = f"{study.style}, shaped {' and '.join(map(show, shapes))}, with {study.weights.about}"
    return Case(about, study.maker.draw(study.style, shapes, next(candidate.seeds)))


def has_sums(study: Study, case: Case) -> bool:
    with _Calls() as calls:
        study.reference(*copies(case.inputs))
    return any(map(_SUMS.search, calls.names))


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})
