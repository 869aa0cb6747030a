"""The options of a check, and the kinds of entry that it takes."""

import dataclasses

import pytest

from fusedserve.models.config.entries import BuiltInEntry, PairEntry

from checks import (
    LINEAR,
    check_entry,
    check_example,
    check_sources,
    outcome,
    overriding,
    write_pair,
)


@pytest.mark.slow
def test_a_gpu_candidate_on_a_cpu_is_inconclusive(tmp_path):
    report = check_sources(tmp_path, LINEAR, overriding("assert x.is_cuda, 'x must be on CUDA'"))
    assert (report.verdict, "needs a GPU" in report.reason) == ("inconclusive", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("gemm_groupnorm_min/wrong_tf32_product", "tf32", "passed"),
        ("convt2d_clamp_gelu/wrong_bfloat16", "fp16", "reduced precision"),
        ("convt2d_clamp_gelu/wrong_bfloat16", "bf16", "passed"),
        ("convt2d_clamp_gelu/wrong_float16_range", "fp16", "passed"),
        ("convt2d_clamp_gelu/wrong_tanh_gelu", "tf32", "approximation"),
        ("gemm_groupnorm_min/wrong_ignores_affine", "bf16", "wrong"),
    ],
)
def test_precision_allows_rounding_and_nothing_else(name, precision, expected):
    assert outcome(check_example(name, precision=precision)) == expected


def test_own_size_is_a_way_out_for_built_in_sizes():
    report = check_example("convt3d_mean_softmax/wrong_depth_built_in", own_size=True)
    assert (report.verdict, report.own_size_only) == ("passed", True)
    assert report.contract.ports[0].axes == (2, 8, 4, 6, 6)


@pytest.mark.slow
def test_files_saved_on_windows_with_neighbours(tmp_path):
    paths = write_pair(
        tmp_path,
        LINEAR,
        "from helper import same\n" + overriding("return same(super().forward(x))"),
    )
    (tmp_path / "helper.py").write_text("def same(x):\n    return x\n")
    for path, encoding in zip(paths.values(), ("utf-8-sig", "utf-16"), strict=True):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert check_entry(PairEntry(**paths)).verdict == "passed"


@pytest.mark.slow
def test_a_built_in_model_gets_the_whole_check():
    entry = BuiltInEntry(builtin="convt2d_min_sum", arguments={"in_channels": 8})
    report = check_entry(entry, times=True)
    assert (report.verdict, report.weights) == ("passed", "by state_dict")
    assert {"lost NaN", "samples leak"} <= set(report.looked_for)
    assert report.timing.shapes == [(2, 8, 8, 12)]


@pytest.mark.slow
def test_training_mode_can_be_ruled_out():
    report = check_example("conv_batchnorm_relu/right_batch_statistics", training=False)
    assert outcome(report) == "wrong"


@pytest.mark.slow
def test_a_candidate_that_is_wrong_in_both_modes_is_reported_as_in_evaluation():
    report = check_example("conv_batchnorm_relu/wrong_skips_the_norm")
    alone = check_example("conv_batchnorm_relu/wrong_skips_the_norm", training=False)
    assert report.notes[-1].startswith("It does not pass in training mode either")
    assert dataclasses.replace(report, notes=report.notes[:-1]) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "is_listed"),
    [("x.is_cuda", True), ("x.device.type == 'cuda'", True), ("x.dim() == 9", False)],
)
def test_a_path_for_the_gpu_is_untested_on_a_cpu(tmp_path, condition, is_listed):
    candidate = overriding(f"return x if {condition} else super().forward(x)")
    report = check_sources(tmp_path, LINEAR, candidate)
    assert report.verdict == "passed"
    assert any("on a GPU" in gap for gap in report.untested) == is_listed


@pytest.mark.slow
def test_a_frozen_axis_and_a_warning_are_each_shown_once(tmp_path, capfd):
    body = "import warnings; warnings.warn(f'old {x.shape}')\nreturn super().forward(x.view(8, 32))"
    report = check_sources(tmp_path, LINEAR, overriding(body))
    assert str(report).count("Fixed: axis 0") == 1, str(report)
    assert capfd.readouterr().err.count("UserWarning: old") == 1
