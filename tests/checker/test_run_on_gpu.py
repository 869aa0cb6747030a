"""What only a GPU shows: streams, Triton, TF32, and a broken context."""

import pytest

from cases import DEVICE
from checks import LINEAR, check_sources, outcome, overriding, stateless

pytestmark = pytest.mark.gpu

SILU = stateless("x * x.sigmoid()", "torch.rand(8, 256).cuda()")
ON_A_SIDE_STREAM = """
side = torch.cuda.Stream()

class ModelNew(Model):
    def forward(self, x):
        main = torch.cuda.current_stream()
        {before}
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            y = F.silu(x)
        {after}
        return y
"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def silu(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offsets, mask=offsets < count)
    tl.store(target + offsets, x / (1 + tl.exp(-x)), mask=offsets < count)

class ModelNew(nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        silu[({blocks},)](x, y, x.numel(), BLOCK=128)
        return y
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("side.wait_stream(main)", "main.wait_stream(side)", "passed"),
        ("", "main.wait_stream(side)", "stray stream"),
        ("side.wait_stream(main)", "", "stray stream"),
    ],
)
def test_a_side_stream_must_be_ordered_at_both_ends(tmp_path, before, after, expected):
    candidate = ON_A_SIDE_STREAM.format(before=before, after=after)
    report = check_sources(tmp_path, SILU, candidate, DEVICE)
    assert outcome(report) == expected, str(report)


def test_a_triton_candidate(tmp_path):
    report = check_sources(tmp_path, SILU, TRITON.format(blocks="(x.numel() + 127) // 128"), DEVICE)
    assert (report.verdict, report.own_size_only) == ("passed", False), str(report)


def test_a_triton_candidate_that_drops_the_last_block(tmp_path):
    candidate = TRITON.format(blocks="max(x.numel() // 128, 1)")
    report = check_sources(tmp_path, SILU, candidate, DEVICE)
    assert outcome(report) in ("unwritten output", "wrong at another size"), str(report)


@pytest.mark.parametrize(
    ("precision", "expected"), [("default", "reduced precision"), ("tf32", "passed")]
)
def test_a_candidate_that_turns_tf32_on_does_not_lower_the_bar(tmp_path, precision, expected):
    reference = LINEAR.replace("width = 32", "width = 512").replace("rand(8,", "rand(256,")
    candidate = "torch.backends.cuda.matmul.allow_tf32 = True\n"
    candidate += overriding("return super().forward(x)")
    report = check_sources(tmp_path, reference, candidate, DEVICE, precision=precision)
    assert outcome(report) == expected, str(report)


def test_a_device_side_assertion_is_a_crash(tmp_path):
    candidate = overriding("return x[torch.full((8,), 2**40, device=x.device)]")
    assert outcome(check_sources(tmp_path, SILU, candidate, DEVICE)) == "crash"


def test_a_recurrent_layer_in_float64_draws_no_warning(tmp_path, capfd):
    reference = """
class Model(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]

get_inputs = lambda: [torch.rand(6, 4, 16)]
get_init_inputs = lambda: [16, 16]
"""
    report = check_sources(tmp_path, reference, "class ModelNew(Model): ...", DEVICE)
    assert (report.verdict, capfd.readouterr().err) == ("passed", ""), str(report)
