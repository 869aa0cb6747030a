"""Any grouping of a long product is right, wherever it leaves float32's range."""

import math

import pytest
import torch
from torch import nn

from fusedserve.checker.judge.comparison import compare
from fusedserve.checker.judge.standard import Standard
from fusedserve.models.base.precision import derived_precision

from checks import check_sources, outcome, overriding, stateless

IN_ORDER = """
y = x.clone()
for i in range(1, x.shape[1]):
    y[:, i] *= y[:, i - 1]
"""
AS_A_TREE = """
y, step = x.clone(), 1
while step < x.shape[1]:
    y[:, step:], step = y[:, step:] * y[:, :-step], 2 * step
"""


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def passes(function, factors, got):
    x, got = torch.tensor([factors]), torch.tensor([got])
    return compare(Standard(derived_precision()), Calling(function), x, got).passed


@pytest.mark.parametrize(
    ("factors", "got", "is_right"),
    [
        ([1e30, 1e30, 1e-30], [1e30, math.inf, math.inf], True),
        ([1e-30, 1e30, 1e30], [1e-30, 1, math.inf], True),
        ([1e-30, 1e-30, 1e30, 1e30], [1e-30, 0, 0, 0], True),
        ([1e30, 1e30, 1e-30], [1e30, math.inf, 2e30], False),
        ([1e30, 1e30, 1e-30], [math.inf, math.inf, math.inf], False),
        ([1e15, 1e15, 1e-15], [1e15, 1e30, math.inf], False),
        ([1e-15, 1e-15, 1e15, 1e15], [1e-15, 1e-30, 0, 0], False),
        ([1e-30, 1e-30, 1e30, 1e30], [0.1, 0, 0, 0], False),
        ([2.0, 0.0, 3.0], [2, 0, math.nan], False),
    ],
)
def test_only_what_follows_leaving_the_range_is_excused(factors, got, is_right):
    assert passes(lambda x: x.cumprod(1), factors, got) == is_right


@pytest.mark.parametrize("product", [lambda x: x.prod(dim=-1), lambda x: torch.prod(x)[None]])
def test_a_whole_product_may_overflow_on_its_way(product):
    assert passes(product, [1e-30, 1e30, 1e30], math.inf)
    assert not passes(product, [1e-15, 1e15, 1e15], math.inf)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (IN_ORDER + "return y", "passed"),
        (AS_A_TREE + "return y", "passed"),
        (AS_A_TREE + "y[:, 150:] = 0\nreturn y", "wrong"),
    ],
    ids=["in order", "as a tree", "cut short"],
)
def test_a_scan_is_judged_on_cases_that_overflow(tmp_path, body, expected):
    reference = stateless("x.cumprod(1)", "torch.rand(128, 200)")
    report = check_sources(tmp_path, reference, overriding(body))
    assert outcome(report) == expected, str(report)
    assert expected == "wrong" or math.isfinite(report.tolerance)
