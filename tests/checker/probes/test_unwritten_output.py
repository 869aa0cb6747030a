"""An output that is never written has one name, whatever its memory held before."""

import pytest

from checks import check_sources, outcome, overriding, stateless

pytestmark = pytest.mark.slow

AFTER_POISON = """
    freed = [torch.full_like(want, {poison}) for _ in range(256)]
    del freed[::2]
    y = torch.empty_like(want)
    y.view(-1)[:-1] = want.view(-1)[:-1]
    return y
"""


@pytest.mark.parametrize(
    ("forward", "poison"), [("x * x", "torch.nan"), ("x.argsort(1)", "2**63 - 1")]
)
def test_memory_that_already_held_the_poison(tmp_path, forward, poison):
    body = "\n    want = super().forward(x)" + AFTER_POISON.format(poison=poison)
    report = check_sources(tmp_path, stateless(forward, "torch.rand(8, 100)"), overriding(body))
    assert outcome(report) == "unwritten output", str(report)
    assert report.finding.message.startswith("1 of its 800 outputs")


def test_a_nan_that_it_computes_is_wrong(tmp_path):
    candidate = overriding("y = torch.empty_like(x).copy_(x * x)\ny[0, 0] = torch.nan\nreturn y")
    report = check_sources(tmp_path, stateless("x * x", "torch.rand(8, 100)"), candidate)
    assert outcome(report) == "wrong", str(report)
