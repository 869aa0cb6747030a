"""A candidate may read the reference's weights in place, and that must excuse nothing."""

import pytest
import torch
from torch import nn

from fusedserve.checker.evidence import build_report
from fusedserve.checker.run import Order, run_check
from fusedserve.checker.study import Study
from fusedserve.checker.subject.loans import Loans
from fusedserve.models.config.entries import PairEntry

from checks import CPU, LINEAR, outcome, overriding, write_pair


def layers(count, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count))).requires_grad_(False)


def lent(reference, model):
    loans = Loans(reference)
    loans.lend(model, {key: value.clone() for key, value in reference.state_dict().items()})
    return loans


def sharing(reference, model):
    addresses = {weight.data_ptr() for weight in reference.parameters()}
    return [name for name, weight in model.named_parameters() if weight.data_ptr() in addresses]


def test_only_equal_matrices_are_lent_and_each_once():
    reference = layers(2)
    model = nn.ModuleDict({"a": layers(1), "b": layers(1), "c": layers(1, seed=1)})
    lent(reference, model)
    assert sharing(reference, model) == ["a.0.weight"]


def test_a_write_by_the_reference_does_not_reach_the_candidate():
    reference, model = layers(1), layers(1)
    loans = lent(reference, model)
    reference[0].weight.data.mul_(2)
    with loans.watching():
        assert torch.equal(model[0].weight, layers(1)[0].weight)
    assert sharing(reference, model) == []


ONCE = """
    if not hasattr(self, "packed"):
        self.packed = self.linear.weight.data.copy_(self.linear.weight.T.clone())
    return self.norm({})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return super().forward(x)", "passed"),
        (ONCE.format("x @ self.packed + self.linear.bias"), "passed"),
        (ONCE.format("self.linear(x)"), "wrong"),
    ],
    ids=["reads", "packs in place", "spoils them"],
)
def test_a_check_with_lent_weights(tmp_path, monkeypatch, body, expected):
    monkeypatch.setattr(Study, "weights_wait_on_host", True)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # so that what a check sets is undone
    shared, lend = [], Loans.lend

    def spy(self, model, **options):
        lend(self, model, **options)
        shared.append(sharing(self._reference, model))

    monkeypatch.setattr(Loans, "lend", spy)
    entry, log = PairEntry(**write_pair(tmp_path, LINEAR, overriding(body))), []
    run_check(Order("tested", entry, CPU, 300), log, lambda *_: None)
    report = build_report("tested", "cpu", log)
    assert outcome(report) == expected, str(report)
    assert shared[0] == ["linear.weight"]
    assert all(shared) == ("packed" not in body)
