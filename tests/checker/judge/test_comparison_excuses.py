"""Each thing that the comparison excuses, and the wrong answer that could hide behind it."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from fusedserve.checker.judge.arithmetic import round_to_tf32
from fusedserve.checker.judge.comparison import compare
from fusedserve.checker.judge.standard import Standard
from fusedserve.models import CATALOGUE
from fusedserve.models.base.precision import derived_precision

from cases import CLAMP_GELU, DEVICE, informative, pair

INF, NAN = math.inf, math.nan


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def judge(function, inputs, got, level="default"):
    return compare(Standard(derived_precision(level)), Function(function), inputs, got)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def with_value(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def pooling(tokens, scores):
    return (scores.softmax(1).unsqueeze(1) @ tokens).squeeze(1)


@pytest.mark.parametrize("function", [pooling, lambda t, s: s.logsumexp(1), lambda t, s: s.amax(1)])
def test_a_mask_of_minus_infinity_excuses_nothing(function):
    inputs = normal(4, 16, 8), with_value(normal(4, 16), (..., slice(10, None)), -INF)
    want = function(*inputs)
    assert judge(function, inputs, want).passed
    for value in (NAN, INF, -INF):
        assert not judge(function, inputs, with_value(want, 1, value)).passed
    assert not judge(function, inputs, want * NAN).passed


@pytest.mark.parametrize(
    "function",
    [
        lambda q, mask: functional.scaled_dot_product_attention(q, q, q, mask),
        lambda q, mask: torch.baddbmm(mask, q, q.mT).softmax(-1),
    ],
)
def test_nor_does_one_that_is_added_to_a_product(function):
    inputs = normal(2, 6, 4), with_value(normal(2, 6, 6) * 0, (..., 4), -INF)
    assert not judge(function, inputs, function(*inputs) * NAN).passed


@pytest.mark.parametrize("special", [INF, NAN])
def test_a_product_spreads_a_special_value_along_its_own_row_only(special):
    inputs = with_value(normal(4, 8), (0, 0), special), normal(8, 5, seed=1)
    want = torch.mm(*inputs)
    assert judge(torch.mm, inputs, with_value(want, 0, NAN)).passed
    assert not judge(torch.mm, inputs, with_value(want, (1, 0), NAN)).passed
    assert not judge(
        torch.mm, inputs, with_value(want, 0, -want[0].nan_to_num(INF, INF, -INF))
    ).passed


def test_a_convolution_spreads_an_infinity_over_a_tile_and_no_further():
    reference, _ = pair(CLAMP_GELU)
    x = with_value(informative((2, 64, 16, 16)), (0, 0, 0, 0), INF)
    for place, fair in [((0, 0, 5, 5), True), ((0, 0, -1, -1), False), ((1, 0, 0, 0), False)]:
        got = with_value(reference(x), place, NAN)
        assert compare(Standard.of(CATALOGUE[CLAMP_GELU]), reference, x, got).passed == fair, place


@pytest.mark.parametrize("given", [INF, -INF, NAN, 0.0])
@pytest.mark.parametrize("due", [INF, -INF, NAN])
def test_the_three_special_values_differ(due, given):
    x = with_value(normal(4, 8), (0, 0), due)
    got = with_value(x * 2, (0, 0), given)
    assert judge(lambda x: x * 2, (x,), got).passed == (str(due) == str(given))


def test_an_overflow_keeps_its_sign_and_proves_nothing():
    x = normal(4, 8).abs() + 100
    result = judge(torch.exp, (x,), x.exp())
    assert (result.passed, result.informative) == (True, False)
    assert not judge(torch.exp, (x,), -x.exp()).passed


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("kept", [1, 32, 63])
def test_masked_outputs_do_not_widen_the_tolerance_of_the_others(fill, kept):
    mask = with_value(normal(64) * 0, slice(kept, None), fill)

    def scores(x, w):
        return x @ w + mask

    x, w = normal(16, 32), normal(32, 64, seed=1) / 6
    right = judge(scores, (x, w), scores(x.flip(1), w.flip(0)))
    assert (right.passed, right.informative) == (True, True)
    wrong = judge(scores, (x, w), scores(x, w * 1.01))
    assert not wrong.passed
    assert wrong.relative_error > wrong.tolerance


def test_nor_does_one_huge_sample():
    x, w = normal(8, 64), normal(64, 256, seed=1) / 8
    x[0] *= 1e8
    assert judge(torch.mm, (x, w), x.flip(1) @ w.flip(0)).passed
    assert not judge(torch.mm, (x, w), with_value(x @ w, 3, 0)).passed


def test_nor_does_a_row_that_the_eager_reference_gets_wrong():
    def shares(x, mask):
        return (x + mask).softmax(1)

    inputs = normal(8, 16), with_value(normal(8, 16) * 0, 0, -1e9)  # which absorbs the scores
    assert judge(shares, inputs, shares(*inputs)).passed
    assert not judge(shares, inputs, shares(inputs[0] * 1.05, inputs[1])).passed


def test_an_index_that_is_off_by_one_is_wrong_however_long_the_axis():
    x = normal(8, 200_000)
    assert not judge(lambda x: x.argmax(1), (x,), x.argmax(1) + 1).passed


def test_integers_are_compared_beyond_the_reach_of_float64():
    x = torch.arange(8, device=DEVICE) * 2**58
    assert judge(lambda x: x + 1, (x,), x + 1).passed
    assert not judge(lambda x: x + 1, (x,), x + 2).passed


def last_argmax(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


def last_first(x):
    return x.shape[1] - 1 - x.flip(1).argsort(dim=1, descending=True, stable=True)


@pytest.mark.parametrize(
    ("function", "candidate", "right"),
    [
        (lambda x: x.argmax(1), last_argmax, False),
        (lambda x: x.max(1, keepdim=True)[1], lambda x: last_argmax(x)[:, None], False),
        (lambda x: x.softmax(1).argmax(1), last_argmax, False),
        (lambda x: x.argmax(1).float(), lambda x: last_argmax(x).float(), False),
        (lambda x: x.argmax(1) + 5, lambda x: last_argmax(x) + 5, False),
        (lambda x: x.sort(dim=1, descending=True, stable=True)[1], last_first, False),
        (lambda x: x > 0.5, lambda x: x >= 0.5, False),
        (lambda x: x == x.amax(1, True), lambda x: x > 9, False),
        (lambda x: x.argsort(1, descending=True), last_first, True),
        (lambda x: x.argsort(1, True)[:, :3], lambda x: last_first(x)[:, :3], True),
        (lambda x: x.topk(9)[1], lambda x: last_first(x)[:, :9], True),
        (lambda x: x.topk(9)[1] * 2, lambda x: last_first(x)[:, :9] * 2, True),
        (lambda x: x.topk(9, sorted=False)[1], lambda x: last_first(x)[:, :9].flip(1), True),
        (lambda x: x.topk(9, sorted=False)[0], lambda x: x.topk(9)[0].flip(1), True),
        (lambda x: x.topk(9, sorted=False)[0], lambda x: x.topk(10)[0][:, 1:], False),
        (lambda x: x.topk(9)[1], lambda x: last_first(x)[:, :9].flip(1), False),
        (lambda x: x.topk(2)[1], lambda x: x.argmax(1, True).repeat(1, 2), False),
        (lambda x: x.topk(2)[1], lambda x: x.topk(2)[1] - 32, False),
        (
            lambda x: x.cumsum(1).gather(1, x.topk(3)[1]),
            lambda x: x.cumsum(1).gather(1, last_first(x)[:, :3]),
            True,
        ),
    ],
)
def test_ties_are_broken_as_torch_promises_and_otherwise_freely(function, candidate, right):
    x = (normal(64, 32) * 2).round().clamp(-3, 3) / 2
    assert judge(function, (x,), function(x)).passed
    assert judge(function, (x,), candidate(x)).passed == right


@pytest.mark.slow
@pytest.mark.parametrize(
    "choose", [lambda y: y.argmax(1), lambda y: y.topk(3, 1)[1], lambda y: y > 0, torch.sign]
)
def test_near_ties_that_tf32_flips_are_excused_and_no_other(choose):
    def function(x, w):
        return choose(functional.conv2d(x, w))

    x, w = normal(4, 8, 64, 64), normal(16, 8, 3, 3, seed=1)
    got = function(round_to_tf32(x), round_to_tf32(w))
    assert (got != function(x.double(), w.double())).sum() > 3
    assert judge(function, (x, w), got).passed
    y = functional.conv2d(x, w)
    y[0, :, 0, 0] *= -1
    assert not judge(function, (x, w), choose(y)).passed


@pytest.mark.parametrize("seed", range(8))
def test_what_follows_from_a_free_choice_is_free_and_nothing_else(seed):
    x, table = (normal(64, 32, seed=seed) * 2).round().clamp(-3, 3), normal(32, seed=99)
    x[0] = normal(32)

    def function(x, table):
        return table[x.topk(3)[1]]

    for indices in (last_first(x), x.argsort(dim=1, descending=True, stable=True)):
        got = table[indices[:, :3]]
        assert judge(function, (x, table), got).passed
        assert not judge(function, (x, table), with_value(got, 0, got[0].flip(0))).passed


def test_rounding_to_tf32_keeps_the_nan_of_a_gpu():
    assert (
        round_to_tf32(torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32))
        .isnan()
        .all()
    )


def quantized(x, rounding=torch.round, zero=0):
    return (rounding(x * 20) + zero).clamp(-128, 127).to(torch.int8)


def count(x):
    return (x > 0).float().sum(1).long()


def integer_product(x):
    return (quantized(x).float() @ quantized(x).float().T).int()


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (quantized, lambda x: quantized(x / 3 * 3), lambda x: quantized(x, torch.trunc)),
        (quantized, quantized, lambda x: quantized(x, zero=(quantized(x) == 9) * 1)),
        (
            lambda x: quantized(x) / 20,
            lambda x: quantized(x) * 0.05,
            lambda x: quantized(x, torch.trunc) / 20,
        ),
        (count, lambda x: (x > 0).sum(1), lambda x: count(x[:, 1:])),
        (integer_product, integer_product, lambda x: integer_product(x) - 1),
    ],
    ids=["truncated", "one level", "dequantized", "count", "product"],
)
def test_a_cast_of_whole_floats_to_integers_excuses_nothing(function, right, wrong):
    x = normal(8, 64)
    assert judge(function, x, right(x)).passed
    assert not judge(function, x, wrong(x)).passed


def test_a_value_halfway_between_two_levels_may_round_either_way():
    x = with_value(normal(8, 64), (0, 0), 0.3250001)
    assert judge(quantized, x, with_value(quantized(x), (0, 0), 6)).passed
