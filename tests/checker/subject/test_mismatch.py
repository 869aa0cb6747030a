"""A finding's words agree with its figures."""

import torch
from torch import nn

from fusedserve.checker.cases.case import Case
from fusedserve.checker.judge.comparison import Judge
from fusedserve.checker.judge.standard import Standard
from fusedserve.checker.subject.mismatch import Mismatch
from fusedserve.models.base.precision import derived_precision


def message(error):
    x = torch.randn(2**16, generator=torch.Generator().manual_seed(0))
    got = x.clone()
    got[7] += error
    judge = Judge(Standard(derived_precision()), nn.Identity(), x)
    return Mismatch(Case("any", (x,)), got, judge, *judge.locate(got)).finding.message


def test_one_bad_value_is_not_shown_as_an_error_below_the_tolerance():
    assert "within the tolerance as a whole, but its worst value" in message(1e-3)
    assert "differs from the reference by 0.00391 of the output's spread" in message(1.0)
