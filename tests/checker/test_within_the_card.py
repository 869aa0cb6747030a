"""A check needs little more memory than one eager run of its reference."""

import runpy

import pytest
import torch

from fusedserve.checker.cases import inputs, sizes
from fusedserve.checker.evidence import build_report
from fusedserve.checker.judge import pieces
from fusedserve.checker.run import Order, run_check
from fusedserve.models.config.entries import PairEntry

from checks import CPU, check_sources, outcome, overriding, stateless, write_pair
from peaks import peak_bytes

pytestmark = pytest.mark.slow

GIB = 2**30
WIDE = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear({0}, {0})

    def forward(self, x):
        return self.linear(x).sigmoid().sum(1, keepdim=True)

get_inputs = lambda: [torch.rand(8, {0})]
"""
SAME = overriding("return super().forward(*x)", "*x")


def large(side):
    """References whose largest tensor has side * side values."""
    return {
        "input": stateless("x.relu()", f"torch.rand({side // 4}, {side * 4})"),
        "output": stateless("a @ b", f"torch.rand({side}, 8), torch.rand(8, {side})", "a, b"),
        "whole": stateless("x.square().mean()", f"torch.rand({side}, {side})"),
        "weight": WIDE.format(side),
    }


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes 4 MiB count as a GiB does."""
    for module, name in (
        (pieces, "PIECE"),
        (inputs, "SMALL_ELEMENTS"),
        (sizes, "_WORKING_INPUTS"),
        (sizes, "_WORKING_INTERMEDIATES"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name) // 256)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # so that what a check sets is undone


@pytest.mark.parametrize("name", ["input", "output", "whole"])
def test_its_peak_is_near_the_references(tmp_path, small_pieces, name):
    side, log = 1024, []
    paths = write_pair(tmp_path, large(side)[name], SAME)
    file = runpy.run_path(str(paths["reference"]))
    with torch.no_grad():
        eager = peak_bytes(lambda: file["Model"]()(*file["get_inputs"]()), CPU)
    order = Order("tested", PairEntry(**paths), CPU, 300)
    used = peak_bytes(lambda: run_check(order, log, lambda *_: None), CPU)
    assert outcome(build_report("tested", "cpu", log)) == "passed"
    # Beside a GPU these would wait on the host: the example, and one eager output.
    example = file["get_inputs"]()
    on_the_host = sum(x.nbytes for x in (*example, file["Model"]()(*example)))
    assert used - on_the_host <= 1.4 * eager


@pytest.mark.parametrize("row", [0, 100, 255])
def test_one_wrong_value_shows_in_any_piece(tmp_path, small_pieces, row):
    wrong = overriding(f"y = x.relu()\ny[{row}, 7] += 0.01 * (1 + y[{row}, 7])\nreturn y")
    entry, log = PairEntry(**write_pair(tmp_path, large(1024)["input"], wrong), own_size=True), []
    run_check(Order("tested", entry, CPU, 300), log, lambda *_: None)
    assert outcome(build_report("tested", "cpu", log)) == "wrong"


@pytest.mark.parametrize(
    ("free", "fraction", "peak", "stays"),
    [(70, 1, 3, True), (70, 0.05, 3, False), (2, 1, 3, False), (70, 1, 68, False)],
    ids=["ample room", "capped", "shared with others", "needed for the model"],
)
def test_a_huge_output_stays_on_the_device_only_with_room_to_spare(
    monkeypatch, free, fraction, peak, stays
):
    """In GiB, on a card of 80."""
    for name, answer in {
        "mem_get_info": (free * GIB, 80 * GIB),
        "get_per_process_memory_fraction": fraction,
        "memory_reserved": GIB,
        "max_memory_allocated": peak * GIB,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    output = torch.empty(GIB // 4, device="meta")
    assert pieces.may_stay_on(torch.device("cuda"), [output]) == stays


def assert_passes_under(gib, folder, reference):
    """The reference's file sets the cap, in the check's own process."""
    device = torch.device("cuda", torch.cuda.current_device())
    total = torch.cuda.get_device_properties(device).total_memory
    if total < (gib + 2) * GIB:
        pytest.skip("needs a larger card")
    cap = f"torch.cuda.set_per_process_memory_fraction({gib * GIB / total}, {device.index})\n"
    report = check_sources(folder, cap + reference, SAME, device)
    assert outcome(report) == "passed", str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["input", "output", "whole"])
def test_it_passes_under_a_cap_on_the_allocator(tmp_path, name):
    assert_passes_under(6, tmp_path, large(20_000)[name])  # with a tensor of 1.5 GiB


@pytest.mark.gpu
def test_weights_pass_where_two_copies_would_not_fit(tmp_path):
    assert_passes_under(2.95, tmp_path, WIDE.format(20_000))  # of 1.5 GiB
