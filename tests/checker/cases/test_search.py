"""The search finds weights under which the output depends on the input, for any reference."""

import pytest
import torch
from torch import nn

from fusedserve.checker.cases.search import redraw

from checks import check_sources, outcome, overriding


def test_trained_variances_stay_positive_when_redrawn():
    norm = nn.BatchNorm1d(256).eval()
    norm.running_var.exponential_(generator=torch.Generator().manual_seed(0))
    norm.running_var[0] = 0  # a dead channel
    drawn = redraw(norm, norm.state_dict()).state["running_var"]
    assert drawn.min() > 0.1 and drawn.std() > 0.1


DEEP = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), {activation}) for _ in range(14)
        )
        self.last = nn.Conv1d(8, 2, 1)

    def forward(self, x):
        {forward}

get_inputs = lambda: [torch.rand(2, 8, 256)]
"""
CHAIN = "return self.last(nn.Sequential(*self.layers)(x))"
# Any weights that carry the input through the softmaxes make the middle chaotic.
SKIPPING = """near = far = nn.Sequential(*self.layers[:2])(x)
        for convolution, _ in self.layers[2:-2]:
            far = (8 * convolution(far)).sin() / 8
        return self.last(nn.Sequential(*self.layers[-2:])(near + far))"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "forward", "statement", "expected"),
    [
        ("nn.ReLU6()", CHAIN, "pass", "passed"),
        ("nn.ReLU6()", CHAIN, "self.layers[7][1] = nn.LeakyReLU(0.1)", "wrong"),
        ("nn.Softmax(-1)", SKIPPING, "pass", "passed"),
        ("nn.Softmax(-1)", SKIPPING, "self.layers[1][1].dim = 1", "wrong"),
    ],
    ids=["chain", "wrong chain", "softmaxes", "wrong softmaxes"],
)
def test_a_deep_model_whose_input_fades_gets_a_verdict(
    tmp_path, activation, forward, statement, expected
):
    reference = DEEP.format(activation=activation, forward=forward)
    candidate = overriding(f"{statement}\nreturn super().forward(x)")
    report = check_sources(tmp_path, reference, candidate, own_size=True)
    assert outcome(report) == expected, str(report)
    if expected == "passed":
        assert ("Middle layers" in " ".join(report.untested)) == (forward == SKIPPING)
