"""How a GEMM's features are shared out among its tiles."""

import random

import pytest

pytest.importorskip("triton")

from fusedserve.kernels.fused import rules, tuning


def parts_of(group, groups, rows, tuned):
    gemm = rules.gemm(group, 4096, False, tuned)
    parts = rules.quickest_parts(gemm.tiles, rows, groups * gemm.slot, tuned)
    used = [(tile["BLOCK_N"], part) for tile, part in zip(gemm.tiles, parts, strict=True) if part]
    return sorted(used, key=lambda each: each[1].start), groups * gemm.slot


@pytest.mark.parametrize("tuned", [tuning.hopper(132), tuning.generic(58)], ids=["hopper", "other"])
def test_every_feature_is_in_one_whole_tile(tuned):
    draw, cut = random.Random(0), 0
    for _ in range(500):
        sizes = draw.randint(1, 300), draw.randint(1, 200), draw.randint(1, 3000)
        used, features = parts_of(*sizes, tuned)
        ends = [0, *(part.stop for _, part in used)]
        assert [part.start for _, part in used] == ends[:-1] and ends[-1] == features
        assert all(part.start % width == 0 for width, part in used)
        assert all(part.stop % width == 0 for width, part in used[:-1])
        cut += len(used) > 1
    assert cut > 20


@pytest.mark.parametrize(
    ("groups", "expected"),
    [(512, [(256, range(8192))]), (289, [(256, range(4096)), (64, range(4096, 4624))])],
)
def test_a_nearly_empty_last_wave_goes_to_smaller_tiles(groups, expected):
    assert parts_of(16, groups, 1024, tuning.hopper(132))[0] == expected
