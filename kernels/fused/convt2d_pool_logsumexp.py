"""10 * logsumexp over channels of (the spatial mean of conv(x) + bias), with no convolution.

Without padding every pixel meets every tap, so the mean is
(plane sums of x) @ (weights summed over taps) / output pixels + the convolution's bias.
The input is read once, and all arithmetic is float32.
"""

import math

import triton.language as tl

from ..means import sum_scale
from ..operands import Forward, PoolLogsumexp, dense
from . import rules, tuning
from .arithmetic import INF
from .launch import Kernel, await_earlier_kernel, cdiv, device_function
from .plan import Plan, Planned

_MAX_PIECES = tl.constexpr(32)
_BLOCK_IN = tl.constexpr(64)
_BLOCK_OUT = tl.constexpr(128)


def limitation(operands: PoolLogsumexp) -> str | None:
    if operands.bias.dim() > 4 or math.prod(operands.bias.shape[:-3]) > 1:
        return "the kernels take a bias_shape like (channels, height, width)"
    return None


def prepare(operands: PoolLogsumexp) -> Forward:
    conv = operands.conv
    shift = conv.bias.float()[None, :, None, None] + operands.bias
    shift = dense(shift[0].flatten(1).T)  # (positions in the bias, channels)
    positions, out_channels = shift.shape
    tap_scale = sum_scale(math.prod(conv.kernel_size))
    tap_sums = (conv.weight.double().sum((2, 3)) * tap_scale).float()
    tap_sums = dense(tap_sums.expand(-1, out_channels))
    launch = tuning.for_device(shift.device).plane_sums
    options = {"num_warps": 8} | ({"maxnreg": rules.ALL_REGISTERS} if positions > 1 else {})

    def describe(plan: Plan) -> None:
        batch, channels, height, width = plan.input.shape
        pixels = height * width
        steps = max(tuning.PLANE_SUM_STEPS, cdiv(pixels, launch["BLOCK"] * _MAX_PIECES.value))
        pieces = cdiv(pixels, steps * launch["BLOCK"])
        sums, scale = plan.scratch(batch, channels, pieces), sum_scale(pixels)
        to_mean = 1 / (math.prod(conv.output_size((height, width))) * scale * tap_scale)
        plan.launch(
            _sum_planes, batch * channels * pieces,
            plan.input, sums, scale, pixels, pieces, steps, **launch,
        )  # fmt: skip
        plan.launch(
            _project_logsumexp, batch,
            sums, tap_sums, shift, plan.output(batch, 1),
            to_mean, pieces, channels, out_channels, POSITIONS=positions, **options,
        )  # fmt: skip

    return Planned(describe, conv.weight.dtype)


@Kernel
def _sum_planes(
    x_ptr: tl.tensor, sums_ptr: tl.tensor, scale: tl.float32,
    pixels: tl.int64, pieces: tl.int32, steps: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Scaling afterwards keeps the bits of tiny values, and scaling first keeps huge ones finite.
    total = _sum_piece(x_ptr, 1.0, pixels, pieces, steps, BLOCK) * scale
    if (tl.abs(total) == INF) | (total != total):
        total = _sum_piece(x_ptr, scale, pixels, pieces, steps, BLOCK)
    tl.store(sums_ptr + tl.program_id(0), total)


@device_function
def _sum_piece(
    x_ptr: tl.tensor, scale: tl.tensor, pixels: tl.tensor, pieces: tl.tensor, steps: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    piece = tl.program_id(0) % pieces
    start = tl.program_id(0) // pieces * pixels.to(tl.int64)
    end = start + pixels
    # Between these two, 16-byte loads are safe. The first piece adds the few values outside.
    VECTOR: tl.constexpr = 128 // x_ptr.dtype.element_ty.primitive_bitwidth
    inner_start, inner_end = (start + (VECTOR - 1)) // VECTOR * VECTOR, end // VECTOR * VECTOR
    few = tl.arange(0, 2 * VECTOR)
    outer = tl.where(
        few < VECTOR, inner_start - 1 - few, tl.maximum(inner_start, inner_end) + few - VECTOR
    )
    rest = tl.load(x_ptr + outer, (piece == 0) & (start <= outer) & (outer < end), 0.0)
    first = inner_start + piece.to(tl.int64) * steps * BLOCK
    total = tl.zeros([BLOCK], tl.float32)
    for step in range(tl.minimum(steps, tl.cdiv(inner_end - first, BLOCK))):
        pixel = first + step * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x_ptr + pixel, pixel < inner_end, 0.0)  # evict_first is 6% slower
        total += values.to(tl.float32) * scale
    return tl.sum(total) + tl.sum(rest.to(tl.float32) * scale)


@Kernel
def _project_logsumexp(
    sums_ptr: tl.tensor, weight_ptr: tl.tensor, shift_ptr: tl.tensor, out_ptr: tl.tensor,
    to_mean: tl.float32, pieces: tl.int32, in_channels: tl.int32, out_channels: tl.int32,
    POSITIONS: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    sample = tl.program_id(0).to(tl.int64)
    total = _logsumexp(
        sums_ptr, weight_ptr, shift_ptr, sample, to_mean, pieces, in_channels, out_channels
    )
    for _ in range(1, POSITIONS):
        shift_ptr += out_channels
        total += _logsumexp(
            sums_ptr, weight_ptr, shift_ptr, sample, to_mean, pieces, in_channels, out_channels
        )
    tl.store(out_ptr + sample, 10 * total)


@device_function
def _logsumexp(
    sums_ptr: tl.tensor, weight_ptr: tl.tensor, shift_ptr: tl.tensor, sample: tl.tensor,
    to_mean: tl.tensor, pieces: tl.tensor, in_channels: tl.tensor, out_channels: tl.tensor,
) -> tl.tensor:  # fmt: skip
    piece = tl.arange(0, _MAX_PIECES)[None, :]
    peak = tl.full([], -INF, tl.float32)
    total = tl.zeros([], tl.float32)
    for out_start in range(0, out_channels, _BLOCK_OUT):
        column = out_start + tl.arange(0, _BLOCK_OUT)
        mask_out = column < out_channels
        logits = tl.load(shift_ptr + column, mask_out, -INF)
        for in_start in range(0, in_channels, _BLOCK_IN):
            row = (in_start + tl.arange(0, _BLOCK_IN)).to(tl.int64)[:, None]
            mask_in = row < in_channels
            offsets = (sample * in_channels + row) * pieces + piece
            means = tl.sum(tl.load(sums_ptr + offsets, mask_in & (piece < pieces), 0.0), 1)
            offsets = row * out_channels + column[None, :]
            weight = tl.load(weight_ptr + offsets, mask_in & mask_out[None, :], 0.0)
            logits += tl.sum(means[:, None] * weight, 0) * to_mean
        new_peak = tl.maximum(peak, tl.max(logits))
        base = tl.where(new_peak > -INF, new_peak, 0.0)
        total = total * tl.exp(peak - base) + tl.sum(tl.exp(logits - base))
        peak = new_peak
    return peak + tl.log(total)
