"""How the reference's weights reach a candidate that keeps them in its own way."""

import pytest
import safetensors.torch
import torch

from fusedserve.checker.report import Misuse

from checks import (
    LINEAR,
    check_sources,
    outcome,
)

FLAT_WEIGHTS = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.Linear(width, width)
        self.packed = nn.Parameter(torch.cat([layer.weight.flatten(), layer.bias]))

    def forward(self, x):
        return F.layer_norm(F.linear(x, self.packed[:-32].view(32, 32), self.packed[-32:]), (32,))
"""


@pytest.mark.slow
def test_by_seed_the_report_says_what_is_untested(tmp_path):
    report = check_sources(tmp_path, LINEAR, FLAT_WEIGHTS)
    assert (report.verdict, report.contract.transfer.route) == ("passed", "seed")
    assert "norm.weight, norm.bias" in report.untested[-1]

    state = {"linear.weight": torch.eye(32)}
    state |= {key: torch.ones(32) for key in ("linear.bias", "norm.weight", "norm.bias")}
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(Misuse, match="only by seed"):
        check_sources(tmp_path, LINEAR, FLAT_WEIGHTS, weights=tmp_path / "w.safetensors")


@pytest.mark.slow
def test_a_weight_that_is_kept_transposed_under_its_own_name(tmp_path):
    candidate = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.Linear(width, width)
        layer.weight.data = layer.weight.data.T.contiguous()
        self.linear, self.norm = layer, nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x @ self.linear.weight + self.linear.bias)
"""
    report = check_sources(tmp_path, LINEAR, candidate)
    assert (report.verdict, report.contract.transfer.route) == ("passed", "seed")


def test_packing_does_not_excuse_an_ignored_weight(tmp_path):
    candidate = """
class ModelNew(Model):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("packed", self.linear.weight.detach().T.contiguous())

    def forward(self, x):
        return F.layer_norm(x @ self.packed + self.linear.bias, (width,), self.norm.weight)
"""
    report = check_sources(tmp_path, LINEAR, candidate)
    assert (outcome(report), report.usual_check) == ("wrong", True)


def own_layers(constructor, forward):
    lines = "\n".join(f"        {line}" for line in constructor)
    return (
        "class ModelNew(nn.Module):\n    def __init__(self, width):\n        super().__init__()\n"
        f"{lines}\n\n    def forward(self, x):\n        return {forward}\n"
    )


NORM = "self.norm = nn.LayerNorm(width)"
DRAWN = [
    "self.weight = nn.Parameter(torch.randn(width, width))",
    "self.bias = nn.Parameter(torch.randn(width))",
    NORM,
]


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "expected"), [("+", "passed"), ("-", "wrong")])
def test_weights_of_its_own_are_paired_by_shape_and_last_name(tmp_path, sign, expected):
    candidate = own_layers(DRAWN, f"self.norm(x @ self.weight.T {sign} self.bias)")
    report = check_sources(tmp_path, LINEAR, candidate)
    assert outcome(report) == expected, str(report)
    assert "linear.weight as weight, linear.bias as bias" in report.weights


@pytest.mark.slow
def test_weights_that_are_scaled_in_place_and_cast_go_in_during_construction(tmp_path):
    constructor = [
        "self.linear = nn.Linear(width, width)",
        "self.linear.weight.data *= 3",
        "self.linear.half()",
        NORM,
    ]
    forward = "self.norm(x @ self.linear.weight.float().T / 3 + self.linear.bias)"
    report = check_sources(
        tmp_path, LINEAR, own_layers(constructor, forward), allow=("reduced-precision",)
    )
    assert [finding.kind for finding in report.findings] == ["reduced precision"], str(report)
    assert report.contract.transfer.route == "construction"
    assert report.contract.precision == report.findings[0].precision


@pytest.mark.slow
def test_weights_that_cannot_go_across_are_no_wrong_answer(tmp_path):
    constructor = ["self.packed = nn.Parameter(torch.randn(width + 1, width))", NORM]
    candidate = own_layers(constructor, "self.norm(x @ self.packed[1:] + self.packed[0])")
    report = check_sources(tmp_path, LINEAR, candidate)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "cannot be put into ModelNew, which draws its own for packed" in report.reason


@pytest.mark.slow
def test_a_packed_copy_of_the_references_weights_excuses_no_wrong_answer(tmp_path):
    candidate = FLAT_WEIGHTS.replace("self.packed[-32:]", "-self.packed[-32:]")
    assert outcome(check_sources(tmp_path, LINEAR, candidate)) == "wrong"


@pytest.mark.slow
def test_a_candidate_that_holds_nothing_for_a_weight_ignores_it(tmp_path):
    constructor = ["self.linear = nn.Linear(width, width)"]
    candidate = own_layers(constructor, "F.layer_norm(self.linear(x), (width,))")
    report = check_sources(tmp_path, LINEAR, candidate)
    assert (outcome(report), report.usual_check) == ("wrong", True)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "expected"), [(1, "passed"), (1.005, "wrong")])
def test_by_seed_a_small_error_is_not_taken_for_rounding(tmp_path, factor, expected):
    reference = LINEAR.replace("self.norm(self.linear(x))", "self.linear(x)")
    constructor = ["layer = nn.Linear(width, width)", "self.rows = [layer.weight, layer.bias]"]
    rounded = "x.half().float() @ self.rows[0].half().float().T"
    candidate = own_layers(constructor, f"{factor} * ({rounded}) + self.rows[1]")
    report = check_sources(tmp_path, reference, candidate, allow=("reduced-precision",))
    assert outcome(report) == expected, str(report)
    assert report.weights.startswith("by seed:")


TWO_BIASES = LINEAR.replace(NORM, "self.bias = nn.Parameter(torch.randn(1, width))").replace(
    "self.norm(self.linear(x))", "self.linear(x).relu() + self.bias"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ("(x @ self.weight.T + self.bias).relu() + self.last", "passed"),
        ("(x @ self.weight.T + self.bias).abs() + self.last", "wrong"),
        ("(x @ self.weight + self.bias).relu() + self.last", "inconclusive"),
    ],
)
def test_each_way_to_pair_its_own_weights_is_tried(tmp_path, forward, expected):
    constructor = [*DRAWN[:2], "self.last = nn.Parameter(torch.randn(width))"]
    report = check_sources(tmp_path, TWO_BIASES, own_layers(constructor, forward))
    assert outcome(report) == expected, str(report)
    assert expected != "passed" or "linear.bias as bias" in report.weights
    assert expected != "inconclusive" or "transpose of the reference's linear.w" in report.reason


# With stock weights, nothing of its input reaches its output.
FADING = """
def block():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(block() for _ in range(18)), nn.Linear(16, 16))

    def forward(self, x):
        return self.layers(x)

get_inputs = lambda: [torch.rand(8, 16)]
"""
RENAMED = """
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.renamed = Model().layers
        {}

    def forward(self, x):
        return self.renamed({})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "argument", "expected"),
    [
        ("self.renamed[0][0].norm = self.renamed[0][1]", "x", "passed"),
        ("self.gain = self.renamed[3][1].weight", "x", "passed"),
        ("self.renamed[0][0].norm = self.renamed[0][1]", "x * 1.01", "wrong"),
        ("pass", "x.half().float()", "reduced precision"),
    ],
)
def test_renamed_layers_take_weights_where_the_seed_shows_nothing(
    tmp_path, statement, argument, expected
):
    report = check_sources(tmp_path, FADING, RENAMED.format(statement, argument))
    assert (outcome(report), "by state_dict" in report.weights) == (expected, True), str(report)


@pytest.mark.slow
def test_a_model_that_fades_by_seed_is_told_to_take_the_weights(tmp_path):
    candidate = """
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = [Model().eval()]

    def forward(self, x):
        return self.hidden[0](x)
"""
    report = check_sources(tmp_path, FADING.replace("18", "40"), candidate)
    assert (report.verdict, "takes no other weights" in report.reason) == ("inconclusive", True)


@pytest.mark.slow
def test_weights_in_a_half_type_go_by_name_where_rounding_hides_the_match(tmp_path):
    reference = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(32, 32), nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return (self.linear(x) * self.gate).tanh() / 64 + 1

get_inputs = lambda: [torch.rand(8, 32)]
"""
    candidate = """
class ModelNew(Model):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16()).float()
"""
    report = check_sources(tmp_path, reference, candidate)
    assert (outcome(report), report.weights) == ("reduced precision", "by state_dict"), str(report)
