"""Reusing a draw changes nothing but the time that it takes."""

import torch
from torch import nn

from fusedserve.checker.subject.initialisers import KnownDraws


def build(seed, slope=5**0.5):
    torch.manual_seed(seed)
    model = nn.Linear(1024, 1024)
    if slope != 5**0.5:
        torch.manual_seed(seed)
        nn.init.kaiming_uniform_(model.weight, a=slope)
    return model.state_dict() | {"next": torch.rand(4)}


def test_the_values_and_the_generator_are_as_without_it():
    draws = KnownDraws(build(0))
    for arguments in [(0,), (0,), (1,), (0, 1.0), (0,)]:
        with draws.reused():
            got = build(*arguments)
        torch.testing.assert_close(got, build(*arguments), rtol=0, atol=0)


def test_a_known_draw_is_copied():
    stock = build(0)
    draws = KnownDraws(stock)
    with draws.reused():
        build(0)
        stock["weight"].fill_(7)
        assert (build(0)["weight"] == 7).all()
    assert (build(0)["weight"] < 1).all()
