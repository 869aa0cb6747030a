"""Which graphs a compiled model has when it serves. Dynamo's graphs run as they are, for speed."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedserve.models.config.entries import PairEntry
from fusedserve.service.repository import pairs

from checks import CPU, check_entry, write_pair

pytestmark = pytest.mark.slow

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        y = x * self.gain
        return {}

get_inputs = lambda: [torch.randn(3, 6, 4)]
"""
DECLARED = {"inputs": {"x": {"shape": ["batch", "tokens", 4]}}, "sizes": {"tokens": 40}}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def check_uncompiled(name, entry, device):
        return check_entry(entry.model_copy(update={"compile": False}))

    def load(result, **keys):
        path = write_pair(tmp_path, MODEL.format(result), "")["reference"]
        return pairs.load_pair("tested", PairEntry(reference=path, compile=True, **keys), CPU)

    monkeypatch.setattr(pairs, "passing_report", check_uncompiled)
    monkeypatch.setattr("fusedserve.checker.subject.compiled._BACKEND", "eager")
    return load


def graphs_run(model, batch, tokens, mode=torch.no_grad):
    with mode():
        x = torch.randn(4, tokens, batch).permute(2, 1, 0)
        torch.testing.assert_close(model.run_fused(x), model.run_reference(x))
    return model.candidate.compiler.counts.run


def test_every_declared_size_has_a_graph_in_any_thread_and_mode(load, caplog):
    model = load("y.sin() if x.shape[1] != 29 else y.cos()", **DECLARED)
    counts = model.candidate.compiler.counts
    compiled, modes = counts.compiled, (torch.no_grad, torch.inference_mode)
    cases = [(b, t, mode) for b in (1, 2, 3, 64) for t in range(1, 41) for mode in modes]
    with ThreadPoolExecutor(1) as thread:
        assert set(thread.map(lambda case: graphs_run(model, *case), cases)) == {1}
    assert (counts.compiled, "eagerly" in caplog.text) == (compiled, False)


def test_a_size_without_a_graph_runs_eagerly_and_says_so_once(load, caplog):
    model = load("y.sin() if x.shape[1] != 29 else y.cos()")
    compiled = model.candidate.compiler.counts.compiled
    assert [graphs_run(model, 2, tokens) for tokens in (28, 29, 29)] == [1, 0, 0]
    assert caplog.text.count("tested was not compiled for the shape (2, 29, 4)") == 1
    assert model.candidate.compiler.counts.compiled == compiled


def test_a_graph_break_is_named(load):
    model = load("torch.compiler.disable(torch.sin)(y) * 2", **DECLARED)
    assert any("leaves a part of it to run eagerly" in note for note in model.notes), model.notes
    assert {graphs_run(model, batch, tokens) for batch in (1, 7) for tokens in (1, 33)} == {2}


def test_a_model_that_needs_a_graph_for_each_size_says_so(load, monkeypatch):
    monkeypatch.setattr("fusedserve.checker.subject.graph_sizes._MOST_GRAPHS", 3)
    model = load("sum(y[:, i] for i in range(x.shape[1]))", **DECLARED)
    assert any("only 3 were compiled" in note for note in model.notes), model.notes


def test_its_weights_go_with_it(load):
    weight = weakref.ref(load("y.sin()", own_size=True).reference.gain)
    gc.collect()
    gc.collect()
    assert weight() is None
