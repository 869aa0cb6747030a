"""What each kind of GPU offers, and the fixed launch shapes. `rules` works out the others."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch

from .hopper import kernel

Launch = Mapping[str, int]

PLANE_SUM_STEPS = 2
SMALL_BATCH_ROWS = 64  # up to here a GEMM is bound by reading its weights


@dataclasses.dataclass(frozen=True)
class Tuning:
    processors: int
    shared_bytes: int  # the most that one program may have
    wide_tiles: bool  # whether 128 x 256 sums fit, with their operands read from shared memory
    strips: Launch  # convt2d_min_sum's; where it is empty, all three convolutions run on the core
    clamp_gelu_strips: Launch
    mean_softmax_strips: Launch
    plane_sums: Launch
    gemm: Launch
    gemm_small_batch: Launch
    gemm_screens: Sequence[Launch]  # each batch size takes its quickest
    gemm_redo: Launch
    # The most that a tensor core loses for each product that it adds, as a share of the sum.
    truncation: float


def _matrix(m: int, n: int, k: int, warps: int, stages: int) -> Launch:
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


def _exact(m: int, n: int, k: int, warps: int, stages: int, shares: bool) -> Launch:
    return {**_matrix(m, n, k, warps, stages), "SHARES_ACCUMULATOR": shares}


def generic(processors: int) -> Tuning:
    """For every GPU from Ampere on: fits the 99 KiB of shared memory of the smallest."""
    return Tuning(
        processors=processors,
        shared_bytes=99 * 1024,
        wide_tiles=False,
        strips={},
        clamp_gelu_strips={},
        mean_softmax_strips={},
        plane_sums={"BLOCK": 4096, "num_warps": 4},
        gemm=_exact(64, 128, 32, warps=8, stages=3, shares=False),
        gemm_small_batch=_exact(64, 64, 64, warps=4, stages=3, shares=False),
        gemm_screens=[_matrix(128, 128, 64, warps=8, stages=3)],
        gemm_redo={"BLOCK_M": 16, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3},
        truncation=2**-23,
    )


def hopper(processors: int) -> Tuning:
    """The fastest of sweeps on an H100 and an H200. Uses up to 227 KiB of shared memory."""
    return dataclasses.replace(
        generic(processors),
        shared_bytes=227 * 1024,
        wide_tiles=True,
        strips={"GROUPS": 4, "SHARED_BYTES": 227 * 1024},
        # What shared memory leaves is L1, which bounds the loads in flight.
        clamp_gelu_strips={"GROUPS": 4, "STARTS_EARLY": 1, "SHARED_BYTES": 163 * 1024},
        mean_softmax_strips={
            "GROUPS": 4,
            "READERS": 7,
            "SLICES": 30,
            "STARTS_EARLY": 1,
            "SHARED_BYTES": 92 * 1024,
        },
        gemm=_exact(128, 128, 64, warps=8, stages=3, shares=True),
        gemm_small_batch=_exact(64, 64, 64, warps=4, stages=6, shares=True),
        gemm_screens=[_matrix(128, n, 64, warps=n // 32, stages=3) for n in (128, 256)],
        gemm_redo={"BLOCK_M": 16, "BLOCK_K": 64, "num_warps": 2, "num_stages": 4},
        # It cuts 16 products and the sum to 25 bits below the largest, then their total to 23.
        truncation=(17 * 2**-25 + 2**-23) / 16,
    )


@functools.cache
def for_device(device: torch.device) -> Tuning:
    if device.type != "cuda":  # Triton's interpreter
        return generic(processors=3)
    properties = torch.cuda.get_device_properties(device)
    if properties.major != 9:
        return generic(properties.multi_processor_count)
    tuned = hopper(properties.multi_processor_count)
    return tuned if kernel.is_available() else dataclasses.replace(tuned, strips={})
