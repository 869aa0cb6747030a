"""A result that is stored in float16, where TF32's tolerance would let it pass."""

import pytest

from checks import check_sources, kinds, overriding, stateless

pytestmark = pytest.mark.slow

RECURRENT = """
class Model(nn.GRU):
    def forward(self, x):
        return super().forward(x.tanh())[1]

get_inputs = lambda: [torch.rand(6, 4, 16)]
get_init_inputs = lambda: [16, 16]
"""
STORED = overriding("return super().forward(x).half().float()")


def test_it_is_named_in_an_ordinary_case(tmp_path):
    report = check_sources(tmp_path, RECURRENT, STORED)
    assert kinds(report) == ["reduced precision"], str(report)
    assert "holds only float16 values" in report.finding.message
    assert "inputs of scale 1," in report.finding.case
    assert report.finding.accepted_by == "--precision fp16"
    assert report.finding.smallest_case


def test_the_flag_passes_it(tmp_path):
    assert check_sources(tmp_path, RECURRENT, STORED, precision="fp16")


@pytest.mark.parametrize(
    "forward", ["x.tanh().half().float()", "(x.tanh() * 50).round()", "(x > 0).float().cumsum(1)"]
)
def test_a_reference_with_such_values_asks_for_no_more(tmp_path, forward):
    reference = stateless(forward, "torch.rand(4, 64)")
    report = check_sources(tmp_path, reference, "class ModelNew(Model): ...")
    assert report, str(report)


def test_it_is_found_where_only_large_inputs_take_that_path(tmp_path):
    reference = stateless("a @ b", "torch.rand(512, 512), torch.rand(512, 16)", "a, b")
    candidate = overriding("return (a @ b).half().float() if len(a) > 256 else a @ b", "a, b")
    report = check_sources(tmp_path, reference, candidate, precision="tf32")
    assert [finding.accepted_by for finding in report.findings] == ["--precision fp16"], str(report)
