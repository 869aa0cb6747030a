"""See whether a candidate computes in a half type, whose rounding can last as a fault's does."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedserve.models.base.precision import STORAGE_TYPES, Level

from ..cases.case import Case
from ..judge.outputs import tensors_in
from ..judge.selection import operation_name
from ..subject.candidate import Candidate
from .dispatch import DispatchMode, call_under

_CONVERSIONS = ("_to_copy", "copy_", "clone", "lift_fresh")


def half_levels(candidate: Candidate, case: Case) -> list[Level]:
    """The types of its results, and of the tensors that it makes for its kernels to write."""
    results = _ResultTypes()
    if not call_under(results, candidate, case, candidate.arguments(case)):
        return []
    return [level for level, dtype in STORAGE_TYPES.items() if dtype in results.seen]


class _ResultTypes(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not (func.is_view or operation_name(func) in _CONVERSIONS):
            self.seen |= {x.dtype for x in tensors_in([result])}
        return result
