"""Memory that was just freed often holds the right output, so fill new memory with NaN."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..evidence import Evidence, found
from ..judge.pieces import flat_pieces
from ..judge.selection import operation_name
from ..report import Finding, Kind
from ..study import Study
from ..subject.candidate import Candidate
from ..subject.guard import Raised
from .dispatch import DispatchMode


def probe(study: Study, candidate: Candidate) -> Evidence:
    finding = find_unwritten(candidate, study.case(candidate, study.style, {}))
    return found(finding) if finding else Evidence(looked_for=[Kind.UNWRITTEN_OUTPUT])


def find_unwritten(candidate: Candidate, case: Case, plain: Tensor | None = None) -> Finding | None:
    """`plain` is its output for this case, which is then narrowed to one, if that is known."""

    def poisoned() -> list[Tensor]:
        outputs = candidate.run(case).values() if plain is None else [candidate.call(case)]
        return list(map(_is_poison, outputs))

    with new_memory_poisoned():
        masks = poisoned()
    if not _count(masks):
        return None
    anyway = poisoned() if plain is None else [_is_poison(plain)]
    count = _count(masks, anyway)
    if count < _count(masks):  # the plain run may have been given memory that held poison
        try:
            with _NewMemoryZeroed():
                anyway = poisoned()
            count = max(count, _count(masks, anyway))
        except Raised:  # it cannot run under a mode
            candidate.renew()
    total = sum(map(Tensor.numel, masks))
    message = f"{count:,} of its {total:,} outputs come from memory that it never wrote."
    return Finding(Kind.UNWRITTEN_OUTPUT, message, case.about) if count else None


def _count(masks: list[Tensor], excused: list[Tensor] | None = None) -> int:
    if excused:
        masks = [a & ~b for a, b in zip(masks, excused, strict=True) if a.shape == b.shape]
    # A GPU counts booleans in a copy of eight times their size.
    return int(sum(piece.count_nonzero() for mask in masks for piece in flat_pieces(mask)))


class _NewMemoryZeroed(DispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if operation_name(func).startswith(("empty", "new_empty")) else result


def _is_poison(values: Tensor) -> Tensor:
    if values.is_floating_point() or values.dtype == torch.bool:
        return values.isnan()
    return values == torch.iinfo(values.dtype).max


@contextlib.contextmanager
def new_memory_poisoned() -> Iterator[None]:
    """In deterministic mode every `empty` is filled, even one made inside a C++ extension."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_deterministic_debug_mode(before)
