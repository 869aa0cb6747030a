"""Pack the weights of the three kernels, and add their launches to a plan."""

import math
from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from ...means import sum_scale
from ...operands import TransposedConv
from ..launch import Kernel, cdiv
from ..plan import Buffer, Plan
from ..tuning import Tuning
from ..weights import pack_weight, pad_channels
from .kernel import CudaKernel

_MIN_SUM = CudaKernel("convt2d_min_sum")
_CLAMP_GELU = CudaKernel("convt2d_clamp_gelu")
_MEAN_SOFTMAX = CudaKernel("convt3d_mean_softmax")
_STRIP_CELLS = 64
_CLAMP_TILE_CELLS = 120
_ALIGNED_PAIRS = 8  # that four threads store together
_CLEARED = tl.constexpr(1024)
_PLANE_CHANNELS = 16
_LEAST_REAL_SHARE = 1 / 4
_ELEMENTS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "Bfloat16"}


def takes_min_sum(conv: TransposedConv, tuned: Tuning) -> bool:
    fits = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (2, 2), (1, 1))
    return fits and conv.out_channels <= 128 and _is_worthwhile(conv, tuned)


def takes_clamp_gelu(conv: TransposedConv, tuned: Tuning) -> bool:
    return (conv.kernel_size, conv.stride) == ((4, 4), (2, 2)) and _is_worthwhile(conv, tuned)


def takes_mean_softmax(conv: TransposedConv, tuned: Tuning) -> bool:
    fits = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3, 3), (1, 1, 1), (1, 1, 1))
    fits &= conv.in_channels <= _PLANE_CHANNELS and conv.out_channels <= 64
    return fits and bool(tuned.strips) and conv.weight.dtype == torch.float32


def _is_worthwhile(conv: TransposedConv, tuned: Tuning) -> bool:
    """The 2-D kernels multiply 64 x 128 channels at a time, however few of them are real."""
    real = conv.in_channels * conv.out_channels / (64 * 128 * cdiv(conv.out_channels, 128))
    return bool(tuned.strips) and conv.in_channels <= 64 and real > _LEAST_REAL_SHARE


def _require_32_bit_planes(plan: Plan) -> None:
    height, width = plan.input.shape[-2:]
    plan.require_32_bit_counts((height + 4) * (width + 4))


def _like_a_strip(taps: Tensor) -> Tensor:
    """(..., k, n) to (..., k / 8, n, 8)"""
    return torch.unflatten(taps, -2, (-1, 8)).transpose(-1, -2).contiguous()


def sum_minima(conv: TransposedConv, tuned: Tuning) -> Callable[[Plan], Buffer]:
    """The plan gets (batch, input rows, output columns and two spare) sums."""
    weight, unscale = pack_weight(conv.weight, 64, 128)
    weight, bias = _like_a_strip(weight), pad_channels(conv.bias.float(), 128, math.inf)

    def describe(plan: Plan) -> Buffer:
        _require_32_bit_planes(plan)
        batch, channels, height, width = plan.input.shape
        sums = plan.scratch(batch, height, 2 * (width + 1))
        tiles = batch * cdiv(height * (width + 1), _STRIP_CELLS - 1)
        plan.launch(
            _MIN_SUM, min(tiles, tuned.processors),
            plan.input, weight, bias, sums,
            unscale, tiles, height, width, conv.output_size((height, width))[0],
            ELEMENT=_ELEMENTS[conv.weight.dtype], CHANNELS=channels, **tuned.strips,
        )  # fmt: skip
        return sums

    return describe


def clamp_gelu(
    conv: TransposedConv, shift: Tensor, multiplier: float, tuned: Tuning
) -> Callable[[Plan, Buffer], None]:
    blocks = cdiv(conv.out_channels, 128)
    roles = 2 * blocks
    weight, unscale = pack_weight(conv.weight, 64, 128 * blocks)
    # A channel is (block, warp, quad, rest), and a row of the product is (warp, px, quad).
    # (dy, py, dx, px, k, block, warp, quad, rest) to (block, rest, py, dy, dx, k, warp, px, quad)
    weight = weight.view(2, 2, 2, 2, 64, blocks, 4, 8, 4).permute(5, 8, 1, 0, 2, 4, 6, 3, 7)
    weight, shift = _like_a_strip(weight.flatten(6)), pad_channels(shift, 128 * blocks, 0.0)
    log2_multiplier = math.log2(abs(multiplier)) if multiplier else -math.inf

    def describe(plan: Plan, out: Buffer) -> None:
        _require_32_bit_planes(plan)
        batch, channels, height, width = plan.input.shape
        pitch = width + 1 + (width + 1) % _ALIGNED_PAIRS
        tiles = batch * cdiv((height + 1) * pitch + _ALIGNED_PAIRS - 1, _CLAMP_TILE_CELLS)
        plan.launch(
            _CLAMP_GELU, roles * min(tiles, max(1, tuned.processors // roles)),
            plan.input, _counters(plan, roles), weight, shift, out,
            unscale, log2_multiplier, tiles, height, width, pitch,
            CHANNELS=channels, OUT_CHANNELS=conv.out_channels, NEGATE=int(multiplier < 0),
            ELEMENT=_ELEMENTS[conv.weight.dtype], **tuned.clamp_gelu_strips,
        )  # fmt: skip

    return describe


def mean_softmax(
    conv: TransposedConv, shift: Tensor, multiplier: float, tuned: Tuning
) -> Callable[[Plan, Buffer], None]:
    out_channels = conv.out_channels
    planes = conv.weight.new_zeros((3, _PLANE_CHANNELS, out_channels, 3, 3))
    planes[:, : conv.in_channels] = conv.weight.movedim(2, 0)
    weight, unscale = pack_weight(planes.flatten(0, 1), 3 * _PLANE_CHANNELS, 64)
    weight, shift = _like_a_strip(weight), pad_channels(shift, 64, -math.inf)

    def describe(plan: Plan, out: Buffer) -> None:
        _require_32_bit_planes(plan)
        batch, channels, depth, height, width = plan.input.shape
        launch, scale = tuned.mean_softmax_strips, sum_scale(depth)
        between = plan.scratch(batch, channels, height * width)
        counts = _counters(plan, batch * cdiv(height * width, 128 * launch["READERS"]) + 1)
        tiles = batch * cdiv(height * (width + 1), _STRIP_CELLS - 2)
        plan.launch(
            _MEAN_SOFTMAX, min(tiles, tuned.processors),
            plan.input, between, counts, weight, shift, out,
            unscale / (depth * scale), scale, multiplier, tiles, depth, height, width,
            ELEMENT="Float32", CHANNELS=channels, OUT_CHANNELS=out_channels, **launch,
        )  # fmt: skip

    return describe


def _counters(plan: Plan, count: int) -> Buffer:
    """Zeros, for the next launch."""
    counts = plan.scratch(count, dtype=torch.int32)
    plan.launch(_clear, cdiv(count, _CLEARED.value), counts, count)
    return counts


@Kernel
def _clear(counts_ptr: tl.tensor, count: tl.int32) -> None:
    index = tl.program_id(0) * _CLEARED + tl.arange(0, _CLEARED)
    tl.store(counts_ptr + index, 0, index < count)
