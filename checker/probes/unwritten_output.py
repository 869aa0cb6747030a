"""Memory that was just freed often holds the right output, so fill new memory with NaN."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from ..cases.case import Case
from ..evidence import Evidence, found
from ..judge.pieces import flat_pieces
from ..report import Finding, Kind
from ..study import Study
from ..subject.candidate import Candidate


def probe(study: Study, candidate: Candidate) -> Evidence:
    finding = find_unwritten(candidate, study.case(candidate, study.style, {}))
    return found(finding) if finding else Evidence(looked_for=[Kind.UNWRITTEN_OUTPUT])


def find_unwritten(candidate: Candidate, case: Case, plain: Tensor | None = None) -> Finding | None:
    """`plain` is its output for this case, which is then narrowed to one, if that is known."""

    def poisoned() -> list[Tensor]:
        outputs = candidate.run(case).values() if plain is None else [candidate.call(case)]
        return list(map(_is_poison, outputs))

    anyway = poisoned() if plain is None else [_is_poison(plain)]
    with new_memory_poisoned():
        masks = poisoned()
    pairs = ((a, b) for a, b in zip(masks, anyway, strict=True) if a.shape == b.shape)
    # A GPU counts booleans in a copy of eight times their size.
    pieces = (piece for pair in pairs for piece in zip(*map(flat_pieces, pair), strict=True))
    if count := sum(int((a & ~b).count_nonzero()) for a, b in pieces):
        total = sum(map(Tensor.numel, masks))
        message = f"{count:,} of its {total:,} outputs come from memory that it never wrote."
        return Finding(Kind.UNWRITTEN_OUTPUT, message, case.about)
    return None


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
