"""What a plan launches, which can be read without running it."""

import random

import pytest

from fusedserve.models import CATALOGUE

from cases import ARGUMENTS, CLAMP_GELU, GEMM, MIN_SUM, NAMES, POOL, SOFTMAX, pair
from geometries import TYPES, draw_arguments, draw_sample_shape

tuning = pytest.importorskip("fusedserve.kernels.fused.tuning")

# docs/performance.md has the timings of these.
ON_HOPPER = {
    MIN_SUM: ["convt2d_min_sum", "_finish"],
    CLAMP_GELU: ["_clear", "convt2d_clamp_gelu"],
    POOL: ["_sum_planes", "_project_logsumexp"],
    GEMM: ["_pack_rows", "_multiply_norm_min", "_add_bias"],
    SOFTMAX: ["_clear", "convt3d_mean_softmax"],
}

on_triton = pytest.mark.parametrize("backend", ["triton-generic"], indirect=True)


@on_triton
@pytest.mark.parametrize("name", NAMES)
def test_stock_models_run_their_tuned_kernels_on_hopper(name, backend, monkeypatch):
    monkeypatch.setattr(tuning, "for_device", lambda device: tuning.hopper(processors=132))
    _, fused = pair(name, backend, **ARGUMENTS[name])
    plan = fused.choice().forward.new_plan((2, *draw_sample_shape(fused, random.Random(0))))
    kernels = [launch.kernel for launch in plan.launches]
    assert [getattr(k, "name", None) or k.function.__name__ for k in kernels] == ON_HOPPER[name]


@on_triton
@pytest.mark.parametrize("kind", ["generic", "hopper"])
@pytest.mark.parametrize("name", NAMES)
def test_no_shape_needs_a_kernel_that_the_self_check_does_not(name, kind, backend, monkeypatch):
    from fusedserve.kernels.fused.launch import variant

    monkeypatch.setattr(tuning, "for_device", lambda device: getattr(tuning, kind)(132))
    draw = random.Random(f"{name} {kind}")

    def variants(fused, batches):
        shapes = [(batch, *draw_sample_shape(fused, draw)) for batch in batches]
        plans = map(fused.choice().forward.new_plan, shapes)
        return {(k, *variant(*rest)) for plan in plans for k, _, *rest in plan.launches}

    for dtype in TYPES * 4:
        fused = pair(name, backend, **draw_arguments(name, draw, 10**5))[1].to(dtype)
        at_start = variants(fused, [shape[0] for shape in CATALOGUE[name].check_shapes])
        assert variants(fused, [1, 16, 64, 65, 1000, 10**5]) <= at_start
