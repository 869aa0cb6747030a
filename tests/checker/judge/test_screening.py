"""What is near enough to eager PyTorch's output to need no judge would pass one."""

import random

import pytest
import torch
from torch import nn

from fusedserve.checker.judge.comparison import Judge
from fusedserve.checker.judge.screening import is_near_eager
from fusedserve.checker.judge.standard import Standard
from fusedserve.models.base.precision import derived_precision

from cases import DEVICE

STANDARD = Standard(derived_precision())


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.exp,
        lambda x: x.softmax(1),
        lambda x: x @ x.T,
        lambda x: (x + 4096) - 4096,
        lambda x: x.masked_fill(x < 0, -1e9),
    ],
)
def test_it_passes_nothing_that_a_judge_fails(function):
    chance, reference, seen = random.Random(0), Function(function), set()
    torch.manual_seed(0)
    for _ in range(60):
        x = torch.randn(16, 64, device=DEVICE) * chance.choice([0.01, 1, 8])
        got = reference(x)
        where = chance.choice([..., (chance.randrange(16), chance.randrange(16))])
        unit = chance.choice([1.0, float(got.std()), got[where].abs()])
        got[where] += unit * 10 ** chance.uniform(-7, -3)
        near = is_near_eager(STANDARD, reference, (x,), "output", got)
        seen.add((near, Judge(STANDARD, reference, x).compare(got).passed))
    assert {(True, True), (False, False)} <= seen
    assert (True, False) not in seen


@pytest.mark.parametrize(
    "spoil", [lambda y: y.double(), lambda y: y[:1], lambda y: y.masked_fill(y > 1, torch.nan)]
)
def test_another_form_or_a_nan_is_left_to_the_judge(spoil):
    x = torch.linspace(-2, 2, 12).view(3, 4)
    assert is_near_eager(STANDARD, nn.ReLU(), (x,), "output", x.relu())
    assert not is_near_eager(STANDARD, nn.ReLU(), (x,), "output", spoil(x.relu()))
