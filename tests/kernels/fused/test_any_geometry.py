"""The precision promise, over geometries, types and shapes that are drawn from seeds."""

import copy
import math
import os
import random

import pytest
import torch

from fusedserve.checker.judge.arithmetic import round_to_tf32
from fusedserve.models import CATALOGUE

from cases import (
    CLAMP_GELU,
    GEMM,
    MIN_SUM,
    NAMES,
    POOL,
    SOFTMAX,
    exact,
    informative,
    operand_weight,
    pair,
)
from geometries import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    TYPES,
    conv,
    draw_arguments,
    draw_sample_shape,
    linear,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("checked_addresses"),
    pytest.mark.parametrize("backend", ["triton", "triton-generic"], indirect=True),
]

SEEDS = int(os.environ.get("GEOMETRY_SEEDS", 60 if torch.cuda.is_available() else 6))
MOST_WEIGHTS = math.inf if torch.cuda.is_available() else 60_000  # the interpreter is slow
PAST_A_WAVE = 2120 if torch.cuda.is_available() else 35  # groups of 18, for 132 processors or 2


# What a few small draws would miss.
CORNERS = {
    "most input channels": (CLAMP_GELU, conv(512, 3, (1, 7), (1, 4)), (512, 1, 2), FLOAT16),
    "most output channels": (MIN_SUM, conv(3, 512, 2, 1, output_padding=0), (3, 3, 4), FLOAT32),
    "long sum in a wide tile": (CLAMP_GELU, conv(256, 200, 2, 1), (256, 2, 3), BFLOAT16),
    "phases apart": (CLAMP_GELU, conv(128, 70, (4, 1), (1, 2)), (128, 1, 3), FLOAT16),
    "bands of rows": (MIN_SUM, conv(3, 5, 3, (2, 1), output_padding=0), (3, 29, 70), FLOAT16),
    "softmax in two passes": (SOFTMAX, conv(2, 300, 2, (2, 1, 1)), (2, 3, 3, 4), FLOAT32),
    "deep sums": (SOFTMAX, conv(3, 5, (7, 1, 2), 1, padding=(5, 0, 0)), (3, 90, 2, 4), FLOAT16),
    "groups wider than a tile": (GEMM, linear(40, 600, 2), (40,), FLOAT32),
    "groups that are stored": (GEMM, linear(4000, 147, 3), (4000,), FLOAT16),
    "groups with a full tail": (GEMM, linear(70, 576, 3), (70,), FLOAT32),
    "groups with a padded tail": (GEMM, linear(64, 333, 9), (64,), BFLOAT16),
    "a last wave of smaller tiles": (
        GEMM,
        linear(16, 18 * PAST_A_WAVE, PAST_A_WAVE),
        (16,),
        FLOAT16,
    ),
    "tails of one feature": (GEMM, linear(24, 700, 140), (24,), FLOAT16),
    "a group in several steps": (GEMM, linear(9, 9000, 1), (9,), BFLOAT16),
    "rows that end inside a step": (GEMM, linear(200, 96, 6), (200,), FLOAT16),
    "pixels that are read in place": (CLAMP_GELU, conv(70, 9, 1, 1), (70, 9, 17), BFLOAT16),
    "and reduced": (
        MIN_SUM,
        conv(64, 99, 1, 1, padding=0, output_padding=0),
        (64, 12, 12),
        FLOAT16,
    ),
    "runs of four": (CLAMP_GELU, conv(5, 70, 3, 1), (5, 8, 12), FLOAT16),
    "runs of two": (SOFTMAX, conv(3, 5, 4, 4, padding=2), (3, 2, 3, 9), BFLOAT16),
    "stock stores in bfloat16": (CLAMP_GELU, conv(60, 128, 4, 2), (60, 3, 10), BFLOAT16),
    "stock stores in float16": (CLAMP_GELU, conv(64, 70, 4, 2), (64, 4, 7), FLOAT16),
    "stock minima in bfloat16": (MIN_SUM, conv(64, 70, 3, 2), (64, 5, 7), BFLOAT16),
    "stock minima in float16": (MIN_SUM, conv(50, 128, 3, 2), (50, 3, 30), FLOAT16),
    "rows that are read in place": (GEMM, linear(256, 96, 6), (256,), BFLOAT16),
    "rows in segments": (GEMM, linear(16500, 12, 2), (16500,), FLOAT32),
}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", NAMES)
def test_drawn(name, seed, backend, request):
    draw = random.Random(f"{name} {seed} {request.node.callspec.params['backend']}")
    arguments = draw_arguments(name, draw, MOST_WEIGHTS)
    models = pair(name, backend, seed, **arguments)
    sample = draw_sample_shape(models[0], draw)
    batch = draw.randint(5, 140) if name == GEMM else 6 if name == POOL else 3
    assert_promise(name, *models, (batch, *sample), TYPES[seed % len(TYPES)], draw)


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(corner, backend):
    name, arguments, sample, dtype = CORNERS[corner]
    shape = (9 if name == GEMM else 3, *sample)
    assert_promise(name, *pair(name, backend, **arguments), shape, dtype, random.Random(corner))


def assert_promise(name, reference, fused, shape, dtype, draw):
    """The first sample has a NaN and the second an Inf, which the others must not notice."""
    scale = draw.choice([1 / 16, 1, 16] if dtype == FLOAT16 else [1e-20, 1, 1e12])
    operand_weight(fused).div_(scale)  # the two models share their weights
    reference, fused, x = reference.to(dtype), fused.to(dtype), informative(shape) * scale
    for sample, value in zip(x, (math.nan, draw.choice([math.inf, -math.inf])), strict=False):
        sample.view(-1)[draw.randrange(sample.numel())] = value
    x = x.to(dtype)
    assert fused.choice().backend == "triton"
    got, reference, x = fused(x).cpu(), reference.cpu(), x.cpu()
    want = exact(reference, x)
    assert (got.shape, got.dtype) == (want.shape, dtype)

    axis = -2 if name == GEMM else -min(got.dim(), len(shape))
    assert torch.equal(got.select(axis, 0).isnan(), want.select(axis, 0).isnan())
    assert not got[~want.isfinite()].isfinite().any()
    kept = want.isfinite()
    kept.select(axis, 1).fill_(False)

    def error(y):
        return (y.double() - want)[kept].norm()

    assert error(got) <= max(allowances(name, reference, x, want[kept], error))


def allowances(name, reference, x, want, error):
    if x.dtype != FLOAT32:
        kind = torch.finfo(x.dtype)
        yield error(reference(x)).nan_to_num(0, 0)
        yield (want.abs().clamp(min=kind.tiny).log2().floor().exp2() * kind.eps).norm()
        return
    yield CATALOGUE[name].precision.spread_share * (want - want.mean()).norm()
    yield 8 * 2**-23 * want.norm()
    if name == GEMM:  # tiny groups can be all but tied, which no float32 resolves
        yield 4 * error(reference(x))
    else:
        rounded = copy.deepcopy(reference)
        operand_weight(rounded).copy_(round_to_tf32(operand_weight(rounded)))
        yield 4 * error(exact(rounded, round_to_tf32(x)))


@pytest.fixture
def checked_addresses(monkeypatch):
    """In the interpreter, a launch stays inside its arguments, and its stores do not race."""
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    from fusedserve.kernels.fused.launch import Kernel

    interpret, load, store = (
        Kernel.interpret,
        Builder.create_masked_load,
        Builder.create_masked_store,
    )
    bounds, stored = [], {}

    def checked_launch(kernel, programs, arguments, constants):
        tensors = [a for a in arguments if isinstance(a, torch.Tensor)]
        bounds[:] = [(a.data_ptr(), a.data_ptr() + a.nbytes) for a in tensors]
        assert all(start % 16 == 0 for start, _ in bounds)
        stored.clear()
        interpret(kernel, programs, arguments, constants)

    def in_use(pointers, mask):
        used = pointers.data[mask.data.astype(bool)]
        if used.size:
            assert any(start <= used.min() and used.max() < end for start, end in bounds)
        return used

    def checked_load(builder, pointers, mask, *others):
        in_use(pointers, mask)
        return load(builder, pointers, mask, *others)

    def checked_store(builder, pointers, values, mask, *others):
        bits = values.data[mask.data.astype(bool)].view(f"u{values.data.itemsize}").tolist()
        assert list(map(stored.setdefault, in_use(pointers, mask).tolist(), bits)) == bits
        return store(builder, pointers, values, mask, *others)

    monkeypatch.setattr(Kernel, "interpret", checked_launch)
    monkeypatch.setattr(Builder, "create_masked_load", checked_load)
    monkeypatch.setattr(Builder, "create_masked_store", checked_store)
