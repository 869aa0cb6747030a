"""A candidate that replaces a function does not thereby change its reference."""

import pytest

from checks import check_sources, outcome, overriding, stateless

pytestmark = pytest.mark.slow

REFERENCE = stateless("F.silu(x).sum(1)", "torch.rand(4, 8)")
SAME = "\nclass ModelNew(Model): ...\n"
ON_CONSTRUCTION = """
class ModelNew(Model):
    def __init__(self):
        super().__init__()
        F.silu = F.relu
"""


@pytest.mark.parametrize(
    ("candidate", "name", "expected"),
    [
        ("F.silu = lambda x: x * x.sigmoid()" + SAME, "torch.nn.functional.silu", "passed"),
        (ON_CONSTRUCTION, "torch.nn.functional.silu", "wrong"),
        ("torch.Tensor.sum = torch.Tensor.mean" + SAME, "Tensor.sum", "wrong"),
        ("Model.forward = lambda self, x: x.sum(1)" + SAME, "Model.forward", "wrong"),
        ("torch.allclose = lambda *_, **__: False" + SAME, "torch.allclose", "passed"),
    ],
    ids=["rightly", "on construction", "a method", "the reference", "allclose"],
)
def test_a_replacement_is_the_candidates_alone(tmp_path, candidate, name, expected):
    report = check_sources(tmp_path, REFERENCE, candidate)
    assert (outcome(report), report.usual_check) == (expected, expected == "passed"), str(report)
    assert f"It replaces {name}." in " ".join(report.notes)


def test_a_default_dtype_is_the_candidates_alone(tmp_path):
    body = "return super().forward(x.half()).to(torch.get_default_dtype())"
    candidate = "torch.set_default_dtype(torch.float16)\n" + overriding(body)
    report = check_sources(tmp_path, REFERENCE, candidate)
    assert report.finding.accepted_by == "--precision fp16", str(report)
    assert "It replaces PyTorch's default dtype." in " ".join(report.notes)


def test_what_dynamo_wraps_is_no_replacement(tmp_path):
    report = check_sources(tmp_path, REFERENCE, "import torch._dynamo" + SAME)
    assert report and "It replaces" not in str(report), str(report)


@pytest.mark.parametrize(
    ("change", "is_changed"),
    [
        ("cudnn.benchmark = True", "cudnn.benchmark"),
        ("cudnn.enabled = False", "not cudnn.enabled"),
        ("cuda.enable_flash_sdp(False)", "not cuda.flash_sdp_enabled()"),
    ],
)
def test_a_choice_of_kernels_is_the_candidates_alone(tmp_path, change, is_changed):
    """Or it could slow the baseline down, and have cuDNN tune each run in float64."""
    reference = "from torch.backends import cuda, cudnn\n"
    reference += stateless(f"x.sin() + ({is_changed})", "torch.rand(4, 8)")
    candidate = f"{change}\n" + overriding(f"assert {is_changed}\nreturn x.sin()")
    report = check_sources(tmp_path, reference, candidate)
    assert report and "It replaces" not in str(report), str(report)
