"""A tanh GELU is still that when its constants are cut short, and no longer when they are wrong."""

import pytest

from checks import check_sources, kinds, outcome, overriding, stateless

pytestmark = pytest.mark.slow

TANH = "0.5 * x * (1 + torch.tanh({}))"
SPELT_OUT = TANH.format("math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)")
FOUR_DIGITS = TANH.format("0.7979 * (x + 0.0447 * x**3)")


def check(folder, reference, candidate):
    files = stateless(reference, "torch.rand(8, 256)"), overriding(f"return {candidate}")
    return check_sources(folder, *files, allow=("approximation",))


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("F.gelu(x)", FOUR_DIGITS),
        ("F.gelu(x)", "x * torch.sigmoid(1.5958 * x + 0.0714 * x**3)"),
        ("F.gelu(x, approximate='tanh')", TANH.format("0.7978 * (x + 0.044715 * x**3)")),
        (SPELT_OUT, FOUR_DIGITS),
    ],
)
def test_short_constants_are_an_approximation(tmp_path, reference, candidate):
    report = check(tmp_path, reference, candidate)
    assert (outcome(report), kinds(report)) == ("passed", ["approximation"]), str(report)
    assert "tanh(0.797" in report.findings[0].message
    assert report.tolerance < 1e-4


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("F.gelu(x)", TANH.format("0.7979 * (x + 0.044 * x**3)")),
        ("F.gelu(x)", TANH.format("0.7979 * (x + 0.044175 * x**3)")),  # two digits swapped
        ("F.gelu(x)", f"{FOUR_DIGITS} + 2e-4 * (len(x) == 3)"),
        ("F.gelu(x)", f"{FOUR_DIGITS} * 1.0002"),
        ("x.tanh()", "(x * (0.798 / math.sqrt(2 / math.pi))).tanh()"),  # which is no GELU
    ],
)
def test_other_small_errors_are_still_wrong(tmp_path, reference, candidate):
    report = check(tmp_path, reference, candidate)
    assert outcome(report) in ("wrong", "wrong at another size"), str(report)
