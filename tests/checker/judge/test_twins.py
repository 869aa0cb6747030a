"""A float64 copy of huge weights would take twice their memory again."""

import torch
from torch import nn

from fusedserve.checker.judge import pieces
from fusedserve.checker.judge.oracle import Method, Oracle
from fusedserve.checker.judge.twins import Twins


@torch.no_grad()
def test_many_middling_layers_are_widened_as_they_are_used(monkeypatch):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    reference = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), *[block] * 2).eval()
    reference.extend(nn.Linear(8, 8) for _ in range(30))
    inputs = (torch.randn(2, 8, 8),)
    copied = Oracle(reference, inputs, Method()).whole()
    monkeypatch.setattr(pieces, "PIECE", 256)
    twin = Twins().of(reference, torch.float64)
    wide = [name for name, w in twin.named_parameters() if w.dim() > 1 and w.element_size() == 8]
    assert wide == []
    shared = Oracle(reference, inputs, Method()).whole()
    torch.testing.assert_close(shared, copied, rtol=1e-12, atol=1e-12)
