"""A kernel whose output is right, and which writes past the end of it."""

import pytest
import torch

from fusedserve.checker.probes import stray_writes
from fusedserve.checker.probes.dispatch import bytes_of
from fusedserve.checker.probes.stray_writes import GuardBands

from cases import DEVICE
from checks import CPU, check_sources, kinds, overriding, stateless

DEVICES = pytest.mark.parametrize(
    "device", [CPU, pytest.param(torch.device("cuda:0"), marks=pytest.mark.gpu)], ids=str
)
# It fills the last tile of 64 behind PyTorch's back, wherever that harms no other memory.
SPILL = """
import ctypes

def spill(y):
    room = y.untyped_storage().nbytes() - y.nbytes
    ctypes.memset(y.data_ptr() + y.nbytes, 0, min(room, -y.nbytes % 256))
    return y
"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offsets, mask=offsets < count)
    tl.store(target + offsets, x + x{mask})

class ModelNew(nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
        return y
"""


def write_after(x):
    with torch._C._DisableTorchDispatch():
        bytes_of(x.untyped_storage())[x.nbytes] = 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "body", "expected"),
    [
        (64, "return spill(x + x)", "wrong at another size"),
        (64, "return spill(x.clone()) * 2", "wrong at another size"),
        (64, "return spill(x) * 2", "wrong at another size"),
        (60, "return spill(x + x)", "wrong"),
    ],
    ids=["its output", "an intermediate", "its input", "at its own size"],
)
def test_a_write_past_the_end_is_named(tmp_path, width, body, expected):
    reference = stateless("x * 2", f"torch.rand(4, {width})")
    report = check_sources(tmp_path, reference, SPILL + overriding(body))
    assert kinds(report) == [expected], str(report)
    assert "writes past the end of a tensor" in report.finding.message


@pytest.mark.slow
def test_at_whole_tiles_alone_it_passes(tmp_path):
    reference = stateless("x * 2", "torch.rand(4, 64)")
    candidate = SPILL + overriding("return spill(x + x)")
    assert check_sources(tmp_path, reference, candidate, own_size=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "return torch.from_numpy((x + 0).numpy() * 2).clone()",
        "with torch.inference_mode():\n    return x + x",
        "return F.pad(x + x, (0, 64))[:, : x.shape[1]].contiguous()",
        "return torch.add(x, x, out=torch.empty(0))",
        "return (x + x).to_sparse().to_dense()",
        "return torch.nested.as_nested_tensor(list(x + x)).to_padded_tensor(0)",
        "import copy\nreturn copy.deepcopy(x + x)",
    ],
)
def test_other_ways_to_get_memory_are_no_stray_write(tmp_path, body):
    report = check_sources(tmp_path, stateless("x * 2", "torch.rand(4, 60)"), overriding(body))
    assert (report.verdict, report.own_size_only) == ("passed", False), str(report)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mask", "expected"), [(", mask=offsets < count", []), ("", ["wrong at another size"])]
)
def test_a_triton_store_needs_its_mask(tmp_path, mask, expected):
    reference = stateless("x * 2", "torch.rand(8, 256)")
    report = check_sources(tmp_path, reference, TRITON.format(mask=mask), DEVICE)
    assert kinds(report) == expected, str(report)


@DEVICES
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_tensor_may_grow_into_its_band(device):
    with GuardBands(device) as bands:
        x = torch.arange(8.0, device=device)
        torch.empty(2, device=device).resize_(64).zero_()
        out = torch.mul(x, 2, out=torch.empty(3, device=device))
        x.clone().untyped_storage().resize_(0)
    assert not bands.were_written()
    assert out.tolist() == [*range(0, 16, 2)]


@DEVICES
def test_a_write_counts_after_its_tensor_was_let_go(monkeypatch, device):
    monkeypatch.setattr(stray_writes, "_MOST_HELD_BYTES", 2**16)
    with GuardBands(device) as bands:
        write_after(torch.ones(4, device=device))
        for _ in range(20):
            torch.ones(4, device=device)
    assert len(bands._ends) <= 4
    assert bands.were_written()


def test_a_huge_tensor_stays_where_it_is(monkeypatch):
    monkeypatch.setattr(stray_writes, "_MOST_HELD_BYTES", 2**16)
    with GuardBands(CPU):
        assert torch.ones(2**15).untyped_storage().nbytes() == 2**17


@pytest.mark.gpu
def test_a_graph_can_be_captured_meanwhile():
    with GuardBands(DEVICE) as bands:
        x, graph = torch.ones(4, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + x
        graph.replay()
    assert (y.tolist(), bands.were_written()) == ([2.0] * 4, False)
