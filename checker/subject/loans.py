"""Let a candidate read huge weights from the reference's memory, so a GPU holds them only once.

The first write to them, by either model, ends that, and the other gets its values back.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedserve.models.weights import State

from ..judge.arithmetic import Change
from ..judge.pieces import fingerprint, flat_pieces
from ..report import Failure, Kind


class _Loan(NamedTuple):
    weight: Tensor  # the reference's parameter
    original: Tensor  # its values, on the host
    fingerprint: list[int]


class Loans:
    def __init__(self, reference: nn.Module) -> None:
        self._reference = reference
        self._loans: list[_Loan] = []
        self._was_written = False

    def recall(self) -> None:
        """Once the borrower is gone."""
        self._loans = []

    def lend(self, model: nn.Module, state: State, values_of: Change = lambda x: x) -> None:
        """In place of each matrix that `model` has yet to move, and that equals the reference's.

        The reference must hold `state`.
        """
        spare = {k: w for k, w in self._reference.named_parameters() if w.dim() > 1 and k in state}
        for name, theirs in () if self._was_written else model.named_parameters():
            keys = [name] if name in spare else list(spare)
            may_borrow = theirs.is_cpu and type(theirs) is nn.Parameter
            equal = (key for key in keys if _same(spare[key], values_of(theirs)))
            if may_borrow and (key := next(equal, None)):
                weight = spare.pop(key)
                theirs.data = weight.data
                self._loans.append(_Loan(weight, state[key], fingerprint([weight])))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around all of the candidate's code."""
        self._separate(restores_both=True)
        try:
            yield
        except Failure as failure:
            if failure.finding.kind is not Kind.CRASH:  # after which nothing can be read
                self._separate(restores_both=False)
            raise
        self._separate(restores_both=False)

    def _separate(self, restores_both: bool) -> None:
        for loan in [*self._loans]:
            if fingerprint([loan.weight]) != loan.fingerprint:
                lent, loan.weight.data = loan.weight.data, torch.empty_like(loan.weight)
                for target in (loan.weight, lent) if restores_both else (loan.weight,):
                    target.copy_(loan.original)
                self._loans = [each for each in self._loans if each is not loan]
                self._was_written = True


def _same(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype, ours.layout) != (theirs.shape, theirs.dtype, theirs.layout):
        return False
    if not (ours.is_contiguous() and theirs.is_contiguous()):
        return False
    pieces = zip(flat_pieces(ours), flat_pieces(theirs), strict=True)
    return all(torch.equal(a, b.to(a.device)) for a, b in pieces)
