"""Kernels that are right but inexact get their own name, and the flag that then passes them."""

import pytest

from checks import check_sources, kinds, overriding, stateless

pytestmark = pytest.mark.slow

NORMED = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gemm, self.norm = nn.Linear(256, 64), nn.GroupNorm(4, 64)
        self.bias = nn.Parameter(torch.randn(1, 64, 1, 1))

    def forward(self, x):
        return self.norm(self.product(x)).amin(1, keepdim=True) + self.bias

    def product(self, x):
        return self.gemm(x)

get_inputs = lambda: [torch.rand(8, 256)]
get_init_inputs = lambda: []
"""
CONVOLUTION = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3)

    def forward(self, x):
        return self.conv(x)

get_inputs = lambda: [torch.rand(2, 4, 8, 8)]
get_init_inputs = lambda: []
"""
SCORE = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gemm = nn.Linear(128, 128)

    def forward(self, x):
        return self.total(self.gemm(x)) * 0.3

    def total(self, x):
        return x.logsumexp(1)

get_inputs = lambda: [torch.rand(32, 128)]
get_init_inputs = lambda: []
"""
POOLED = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3)
        self.conv.bias.data /= 100

    def forward(self, x):
        return self.product(x).mean((2, 3))

    def product(self, x):
        return self.conv(x)

get_inputs = lambda: [torch.randn(2, 4, 250, 250)]
get_init_inputs = lambda: []
"""
ROUNDINGS = """
from fusedserve.checker.judge.arithmetic import round_to_tf32 as rounded, truncate_to_tf32 as cut
half, brain = (lambda x: x.half().float()), (lambda x: x.bfloat16().float())
"""
ROWS, MATRICES = "torch.rand(4, 96)", "torch.rand(8, 256), torch.rand(256, 8)"
PAIR = "torch.rand(256, 256), torch.rand(256, 256)"
LABELLED = "torch.rand(256, 256), torch.randint(2, (256,)) * 2.0 - 1"
HALF_CONVOLUTION = "F.conv2d(half(x), half(self.conv.weight), half(self.conv.bias)).half()"
BIAS_IN_HALF = (
    "(F.conv2d(half(x), half(self.conv.weight)).half() + self.conv.bias.half()[:, None, None])"
    ".float()"
)
ERF_GELU = "0.5 * x * (1 + torch.erf(x / 2 ** 0.5))"
TANH_GELU = "0.5 * x * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x ** 3)))"
ONE_PASS = "(x - x.mean(1, True)) * ((x * x).mean(1, True) - x.mean(1, True) ** 2 + 1e-5).rsqrt()"


def product(expression):
    return f"class ModelNew(Model):\n    def product(self, x):\n        return {expression}\n"


REDUCED = {
    "float16 ahead of a norm": (
        NORMED,
        product("half(F.linear(half(x), half(self.gemm.weight), half(self.gemm.bias)))"),
        "fp16",
    ),
    "truncation ahead of a norm": (
        NORMED,
        product("F.linear(cut(x), cut(self.gemm.weight), self.gemm.bias)"),
        "tf32",
    ),
    "truncation of positive values": (
        stateless("a @ b", MATRICES, "a, b"),
        overriding("return cut(a) @ cut(b)", "a, b"),
        "tf32",
    ),
    "a result rounded to float16": (
        CONVOLUTION,
        overriding(f"return {HALF_CONVOLUTION}.float()"),
        "fp16",
    ),
    "a result left in float16": (CONVOLUTION, overriding(f"return {HALF_CONVOLUTION}"), "fp16"),
    "a bias that is added to a float16 result, ahead of a mean": (
        POOLED,
        product(BIAS_IN_HALF),
        "fp16",
    ),
    # In these, the value that is rounded moves by less than an ulp when each operand moves.
    "a mean squared error": (
        stateless("F.mse_loss(a, b)", PAIR, "a, b"),
        overriding("return half(F.mse_loss(a, b))", "a, b"),
        "fp16",
    ),
    "a hinge loss": (
        stateless("(1 - a * b).relu().mean()", LABELLED, "a, b"),
        overriding("return half((1 - a * b).relu().mean())", "a, b"),
        "fp16",
    ),
    "pooled channels": (
        stateless("x.mean((2, 3)).sin()", "torch.rand(2, 4, 128, 128)"),
        overriding("return brain(x.mean((2, 3))).sin()"),
        "bf16",
    ),
    "a total that hardly varies": (
        SCORE,
        "class ModelNew(Model):\n    def total(self, x):\n        return brain(x.logsumexp(1))\n",
        "bf16",
    ),
}


@pytest.mark.parametrize("name", REDUCED)
def test_reduced_precision_names_the_flag_that_passes_it(tmp_path, name):
    reference, candidate, level = REDUCED[name]
    report = check_sources(tmp_path, reference, ROUNDINGS + candidate)
    assert kinds(report) == ["reduced precision"], str(report)
    assert report.finding.accepted_by == f"--precision {level}"
    report = check_sources(tmp_path, reference, ROUNDINGS + candidate, precision=level)
    assert (report.verdict, report.findings) == ("passed", []), str(report)


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss(a, b) * 1.0003",
        "F.mse_loss(a, b) + 1e-4",
        "((a - b) * (1 + 1e-3 * (a - b).tanh())).square().mean()",
        "F.mse_loss(half(a), half(b)) * 1.0003",
        "F.mse_loss(a, b) * (1.0003 if a.min() >= 0 else 1)",
    ],
)
def test_a_fault_as_small_as_the_rounding_of_a_loss_is_still_wrong(tmp_path, loss):
    reference = stateless("F.mse_loss(a, b)", PAIR, "a, b")
    report = check_sources(tmp_path, reference, ROUNDINGS + overriding(f"return {loss}", "a, b"))
    assert report.finding.kind == "wrong", str(report)


def test_computing_in_float16_excuses_no_more_than_its_rounding(tmp_path):
    report = check_sources(tmp_path, POOLED, ROUNDINGS + product(f"{BIAS_IN_HALF} * 1.005"))
    assert report.finding.kind == "wrong", str(report)


def test_strict_allows_no_tf32_in_a_convolution(tmp_path):
    body = "return F.conv2d(rounded(x), rounded(self.conv.weight), self.conv.bias)"
    report = check_sources(tmp_path, CONVOLUTION, ROUNDINGS + overriding(body), precision="strict")
    assert (kinds(report), report.finding.precision) == (["reduced precision"], "default")
    report = check_sources(tmp_path, CONVOLUTION, "class ModelNew(Model): ...", precision="strict")
    assert (report.contract.precision, report.tolerance < 1e-4) == ("strict", True)


@pytest.mark.parametrize(
    ("forward", "candidate", "kind", "words"),
    [
        ("F.gelu(x)", TANH_GELU, "approximation", "tanh GELU"),
        (ERF_GELU, "x * torch.sigmoid(1.702 * x)", "approximation", "sigmoid GELU"),
        (TANH_GELU, "F.gelu(x)", "approximation", "exact GELU"),
        ("F.layer_norm(x, (96,))", ONE_PASS, "extreme offset", "offset 256"),
        ("x.tanh()", "((2 * x).exp() - 1) / ((2 * x).exp() + 1)", "extreme scale", "scale 128"),
        ("F.elu(x)", "x.where(x > 0, x.exp() - 1)", "extreme scale", "scale 9.5"),
        ("F.gelu(x)", "F.gelu(x) * 1.0003", "wrong", "systematic"),
        ("x.var(1)", "x.var(1, correction=0.99)", "wrong", "systematic"),
    ],
)
def test_a_formula_is_named_for_what_it_is(tmp_path, forward, candidate, kind, words):
    report = check_sources(tmp_path, stateless(forward, ROWS), overriding(f"return {candidate}"))
    assert report.finding.kind == kind, str(report)
    assert words in str(report.finding)
    assert {finding.severity for finding in report.findings} == {report.finding.severity}
