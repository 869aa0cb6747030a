"""Write the input channels-last in 16 bits, the form that the core multiplies.

A half type stays as it is. Float32, and sums over depth, become float16, which has TF32's mantissa
at twice its speed but not its range, so each sample is scaled by a power of two. Finding its
largest value first would read the input twice. Instead the scale is guessed from a few scattered
values, and a second launch packs again only the samples whose true peak fell outside [2^10, 65504].
Either way, values down to 2^-24 of the peak keep all their bits.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from ...means import sum_scale
from ...operands import HALF_TYPES, TransposedConv
from .. import rules
from ..arithmetic import finite_magnitude, invert_power_of_two, scale_into_binade
from ..launch import Kernel, await_earlier_kernel, cdiv, device_function
from ..plan import Buffer, Plan
from .depth import sum_for_tap, sum_interior

_PROBES = tl.constexpr(64)
_PEAKS_PER_STEP = tl.constexpr(1024)
_REPACKING_PROGRAMS = 512
_VECTOR = 8  # packed channels in one 16-byte load


@dataclass(frozen=True)
class Format:
    """A packed pixel is (taps along the depth, parts, padded channels)."""

    channels: int
    padded: int
    scaled: bool
    # A half type's sums over depth have more bits than it has, and a second part keeps them.
    parts: int
    folds: bool
    taps: int
    stride: int
    padding: int

    @classmethod
    def of(cls, conv: TransposedConv) -> Self:
        folds, is_half = len(conv.stride) == 3, conv.weight.dtype in HALF_TYPES
        padded = cdiv(conv.in_channels, _VECTOR) * _VECTOR
        depth = (conv.kernel_size[0], conv.stride[0], conv.padding[0]) if folds else (1, 1, 0)
        parts = 2 if folds and is_half else 1
        return cls(conv.in_channels, padded, folds or not is_half, parts, folds, *depth)

    @property
    def size(self) -> int:
        return self.taps * self.parts * self.padded

    def arrange(self, weight: Tensor) -> Tensor:
        """The weights as (a packed pixel's channels, out, kh, kw)."""
        by_tap = weight.movedim(2, 0) if self.folds else weight[None]
        arranged = weight.new_zeros((self.taps, self.parts, self.padded, *by_tap.shape[2:]))
        arranged[:, :, : self.channels] = by_tap[:, None]
        return arranged.flatten(0, 2)


class Packed(NamedTuple):
    pixels: Buffer  # (N, H * W, the format's size)
    unscale: Buffer  # for each sample, if the format is scaled
    slice_scale: float  # a further factor on sums over depth


def pack_input(plan: Plan, form: Format) -> Packed:
    x = plan.input
    batch, pixels = x.shape[0], x.shape[-2] * x.shape[-1]
    depth, slice_scale = (x.shape[2], sum_scale(x.shape[2])) if form.folds else (1, 1.0)
    launch = rules.packing(form.padded, form.folds)
    tiles = cdiv(pixels, launch["BLOCK_P"]) * cdiv(form.padded, launch["BLOCK_C"])
    packed = plan.scratch(batch, pixels, form.size, dtype=torch.float16 if form.scaled else x.dtype)
    peaks, unscale = plan.scratch(batch, tiles if form.scaled else 1), plan.scratch(batch)
    sizes = (slice_scale, depth, pixels, tiles)
    plan.launch(_pack_with_guess, batch * tiles, x, packed, peaks, *sizes, F=form, **launch)
    if form.scaled:
        helpers = min(tiles, cdiv(_REPACKING_PROGRAMS, batch))
        plan.launch(
            _repack_wrong_guesses, batch * helpers,
            x, packed, peaks, unscale, *sizes, helpers, F=form, **(launch | rules.REPACKING),
        )  # fmt: skip
    return Packed(packed, unscale, slice_scale)


@device_function
def _guess_scale(
    x_ptr: tl.tensor, sample: tl.tensor, size: tl.tensor, slice_scale: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    # Golden-ratio steps do not fall into step with rows or planes.
    fractions = (tl.arange(0, _PROBES) * 40503 + 20000) % 65536
    probes = tl.load(x_ptr + sample * size + (fractions.to(tl.int64) * size >> 16))
    peak = tl.max(finite_magnitude(probes.to(tl.float32)))
    # A sum over depth grows by between sqrt(depth) and depth. 2^12 leaves room on both sides.
    return scale_into_binade(peak * (0.5 * (depth + 1) * slice_scale), 12)


@device_function
def _pack_tile(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, sample: tl.tensor, tile: tl.tensor, scale: tl.tensor,
    slice_scale: tl.tensor, depth: tl.tensor, pixels: tl.tensor,
    F: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pack BLOCK_C channels of BLOCK_P pixels, and return their largest finite magnitude."""
    BLOCKS: tl.constexpr = (F.padded + BLOCK_C - 1) // BLOCK_C
    channel = (tile % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C))[:, None]
    pixel = ((tile // BLOCKS).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P))[None, :]
    source = x_ptr + (sample * F.channels + channel) * depth * pixels + pixel
    target = packed_ptr + (sample * pixels + pixel) * F.size + channel
    exists, has_room = (
        (pixel < pixels) & (channel < F.channels),
        (pixel < pixels) & (channel < F.padded),
    )
    peak = tl.zeros([], tl.float32)
    if F.folds:
        interior = sum_interior(source, exists, slice_scale, depth, pixels, F)
        for tap in range(F.taps):
            values = sum_for_tap(interior, tap, source, exists, slice_scale, depth, pixels, F)
            peak = tl.maximum(peak, tl.max(finite_magnitude(values)))
            high = (values * scale).to(tl.float16)
            tl.store(target + tap * (F.parts * F.padded), high, has_room)
            if F.parts == 2:
                low = (values * scale - high.to(tl.float32)).to(tl.float16)
                tl.store(target + (2 * tap + 1) * F.padded, low, has_room)
    elif F.scaled:
        values = tl.load(source, exists, 0.0)
        peak = tl.max(finite_magnitude(values))
        tl.store(target, (values * scale).to(tl.float16), has_room)
    else:
        tl.store(target, tl.load(source, exists, 0.0), has_room)
    return peak


@Kernel
def _pack_with_guess(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, peaks_ptr: tl.tensor,
    slice_scale: tl.float32, depth: tl.int32, pixels: tl.int64, tiles: tl.int32,
    F: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = 128 // x_ptr.dtype.element_ty.primitive_bitwidth
    pixels = pixels.to(tl.int64)
    sample, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    scale = 1.0
    if F.scaled:
        scale = _guess_scale(x_ptr, sample, F.channels * pixels * depth, slice_scale, depth)
    # Both branches are in one variant, so that no shape has to wait for the compiler.
    if pixels % VECTOR == 0:
        aligned = pixels // VECTOR * VECTOR  # shows the compiler that 16-byte loads are safe
        peak = _pack_tile(
            x_ptr, packed_ptr, sample, tile, scale, slice_scale, depth, aligned, F, BLOCK_C, BLOCK_P
        )
    else:
        peak = _pack_tile(
            x_ptr, packed_ptr, sample, tile, scale, slice_scale, depth, pixels, F, BLOCK_C, BLOCK_P
        )
    if F.scaled:
        tl.store(peaks_ptr + tl.program_id(0), peak)


@Kernel
def _repack_wrong_guesses(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, peaks_ptr: tl.tensor, unscale_ptr: tl.tensor,
    slice_scale: tl.float32, depth: tl.int32, pixels: tl.int64, tiles: tl.int32, helpers: tl.int32,
    F: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    pixels = pixels.to(tl.int64)
    sample, helper = (tl.program_id(0) // helpers).to(tl.int64), tl.program_id(0) % helpers
    scale = _guess_scale(x_ptr, sample, F.channels * pixels * depth, slice_scale, depth)

    peaks = tl.zeros([_PEAKS_PER_STEP], tl.float32)
    for start in range(0, tiles, _PEAKS_PER_STEP):
        index = start + tl.arange(0, _PEAKS_PER_STEP)
        peaks = tl.maximum(peaks, tl.load(peaks_ptr + sample * tiles + index, index < tiles, 0.0))
    peak = tl.max(peaks)

    if (peak > 0) & ((peak * scale < 1024.0) | (peak * scale > 65504.0)):
        scale = scale_into_binade(peak, 14)
        for tile in range(helper, tiles, helpers):
            _pack_tile(
                x_ptr, packed_ptr, sample, tl.cast(tile, tl.int32), scale, slice_scale, depth,
                pixels, F, BLOCK_C, BLOCK_P,
            )  # fmt: skip
    tl.store(unscale_ptr + sample, invert_power_of_two(scale), helper == 0)
