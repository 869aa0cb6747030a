"""A compiled model serves the graphs that its check stored, and no start traces it again."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from fusedserve.checker import verdicts
from fusedserve.models.config.entries import PairEntry
from fusedserve.service.repository import pairs

from checks import CPU, check_entry, start_fork_server, write_pair
from emulated_graphs import until_replayed
from servers import Server, fusedserve
from wire import output_of, post, sample

pytestmark = pytest.mark.slow

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 16), nn.LayerNorm(16)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return (x * 3).sin().cumsum(1)

get_inputs = lambda: [torch.randn(3, 6, 16)]
"""
# Dynamo's graphs as they are, for speed. The check's process learns of that from the file.
WITHOUT_INDUCTOR = """
from fusedserve.checker.subject import compiled
compiled._BACKEND = "eager"
"""
WRONG_AT_ONE_SIZE = """
class Model(nn.Module):
    def forward(self, x):
        return x.cos() if torch.compiler.is_compiling() and x.shape[1] == 29 else x.sin()

get_inputs = lambda: [torch.randn(3, 6, 16)]
"""
DECLARED = {"inputs": {"x": {"shape": ["batch", "tokens", 16]}}, "sizes": {"tokens": 40}}
CONFIG = """
[models.tested]
reference = "reference.py"
compile = true
sizes = { tokens = 40 }
inputs.x = { shape = ["batch", "tokens", 16] }
"""


def entry_in(folder):
    return PairEntry(reference=folder / "reference.py", compile=True, **DECLARED)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    write_pair(folder, WITHOUT_INDUCTOR + MODEL, "")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FUSEDSERVE_CACHE_DIR", str(folder / "cache"))
        report = check_entry(entry_in(folder), remember=True)
    assert (report.verdict, report.notes) == ("passed", []), str(report)
    return folder


@pytest.fixture
def folder(prepared, tmp_path, monkeypatch):
    moved = shutil.copytree(prepared, tmp_path / "moved")
    monkeypatch.setenv("FUSEDSERVE_CACHE_DIR", str(moved / "cache"))
    monkeypatch.setattr("fusedserve.checker.subject.compiled._BACKEND", "eager")  # to restore it
    start_fork_server()
    return moved


def traces_until_it_serves_every_size(folder):
    before = counters["stats"]["unique_graphs"]
    model = pairs.load_pair("tested", entry_in(folder), CPU)
    for shape in [(batch, tokens, 16) for batch in (1, 2, 70) for tokens in (1, 2, 29, 40)]:
        x = torch.randn(shape)
        torch.testing.assert_close(model.run_fused(x), model.run_reference(x))
        assert model.candidate.compiler.counts.run == 1
    return counters["stats"]["unique_graphs"] - before


def test_a_remembered_model_is_neither_checked_nor_traced(folder, monkeypatch):
    monkeypatch.setattr(pairs, "passing_report", lambda *_: pytest.fail("it was checked again"))
    assert traces_until_it_serves_every_size(folder) == 0


def test_a_damaged_graph_means_compiling_and_checking_again(folder, caplog):
    (path,) = (folder / "cache/verdicts").iterdir()
    document = json.loads(path.read_text())
    graph = document["pass"]["graphs"][-1]
    graph[1] = graph[1][:400] + graph[1][404:]
    path.write_text(json.dumps(document))
    assert verdicts.recall(path.stem, entry_in(folder)) is None
    assert traces_until_it_serves_every_size(folder) == 0  # the check's process has traced it
    assert verdicts.recall(path.stem, entry_in(folder)).graphs
    assert "cannot be used" not in caplog.text


def test_graphs_that_do_not_load_are_compiled_at_the_start(folder, monkeypatch, caplog):
    monkeypatch.setattr("fusedserve.checker.subject.compiled.WholeGraph", lambda data: 1 / 0)
    assert traces_until_it_serves_every_size(folder) > 0
    assert "The stored graphs of tested cannot be used" in caplog.text


def test_the_check_judges_a_graph_that_only_one_size_takes(tmp_path):
    write_pair(tmp_path, WITHOUT_INDUCTOR + WRONG_AT_ONE_SIZE, "")
    report = check_entry(entry_in(tmp_path))
    assert report.verdict == "failed" and ", 29, 16)" in str(report), str(report)


@pytest.mark.gpu
def test_inductors_stored_kernels_are_captured_and_replayed(tmp_path):
    write_pair(tmp_path, MODEL, "")
    (config := tmp_path / "models.toml").write_text(CONFIG)
    flags = ("--config", config, "--cache-dir", tmp_path / "cache")
    checked = fusedserve("check", *flags)
    assert checked.returncode == 0 and "traces it again" not in checked.stdout, checked
    with Server(*flags) as server:
        for shape in [(3, 6, 16), (1, 1, 16), (1, 40, 16), (5, 1, 16)]:
            until_replayed(server, "tested", lambda s=shape: post(server, "tested", sample(s)))
            for x in (sample(shape, seed) for seed in range(1, 4)):
                want = output_of(post(server, "tested", x, params={"backend": "reference"}))
                np.testing.assert_allclose(output_of(post(server, "tested", x)), want, atol=1e-3)
        assert "remembered" in server.log
        assert not any(words in server.log for words in ("Compiling", "cannot be used", "eagerly"))
