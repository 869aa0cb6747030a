"""A transposed convolution with its weights laid out for the core, and the core's launch."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...operands import TransposedConv
from .. import rules
from ..launch import cdiv
from ..plan import Buffer, Plan
from ..tuning import Tuning
from ..weights import pad_channels, weight_scale
from . import core, packing
from .geometry import Geometry

MOST_CHANNELS, LARGEST_KERNEL, LARGEST_STRIDE = 512, 7, 4


class Epilogue(NamedTuple):
    function: Any  # a device function of (tile, out_ptr, multiplier, G)
    spare_channels: float  # the value of those that only fill the last block
    reduces_channels: bool
    stores_pixels: bool


def limitation(conv: TransposedConv) -> str | None:
    if max(conv.in_channels, conv.out_channels) > MOST_CHANNELS:
        return f"the kernels take at most {MOST_CHANNELS} input and {MOST_CHANNELS} output channels"
    if max(conv.kernel_size) > LARGEST_KERNEL:
        return f"the kernels take a kernel_size of at most {LARGEST_KERNEL}"
    if max(conv.stride) > LARGEST_STRIDE:
        return f"the kernels take a stride of at most {LARGEST_STRIDE}"
    return None


class Layer:
    """A 3-D convolution stands for its mean over depth, which is a 2-D one of the folded input."""

    def __init__(
        self, conv: TransposedConv, shift: Tensor, epilogue: Epilogue, tuned: Tuning
    ) -> None:
        self._conv, self._epilogue, self._tuned = conv, epilogue, tuned
        self._format, in_place = packing.Format.of(conv), rules.reads_in_place(conv)
        weight, self._unscale = conv.weight, 1.0
        if self._format.scaled:
            scale = weight_scale(weight.float())
            weight, self._unscale = (weight.float() * scale).half(), 1 / scale.item()
        weight = self._format.arrange(weight)
        kernel_h, kernel_w = conv.kernel_size[-2:]
        (stride_h, stride_w), (padding_h, padding_w) = conv.stride[-2:], conv.padding[-2:]
        untiled = Geometry(
            conv.in_channels if in_place else len(weight), conv.out_channels,
            kernel_h, kernel_w, stride_h, stride_w, padding_h, padding_w,
            self._format.scaled, epilogue.reduces_channels, epilogue.stores_pixels, in_place,
        )  # fmt: skip
        self.geometry, self._options = rules.convolution(untiled, conv.weight.itemsize, tuned)
        self._weight = _in_steps(weight[: untiled.channels], self.geometry)
        channels = self.geometry.blocks * self.geometry.block_c
        self._shift = pad_channels(shift, channels, epilogue.spare_channels)

    def band_rows(self, plan: Plan) -> int:
        """The rows of cells that one program goes down."""
        g = self.geometry
        rows, columns = g.cells(*self._conv.output_size(plan.input.shape[2:])[-2:])
        programs = plan.input.shape[0] * g.roles * rows * columns // g.block_m
        return 1 if g.stores_pixels or g.in_place else rules.band_rows(rows, programs, self._tuned)

    def launch(self, plan: Plan, out: Buffer, multiplier: float = 1.0) -> None:
        g, (batch, _, *size) = self.geometry, plan.input.shape
        *out_depth, out_height, out_width = self._conv.output_size(size)
        rows, columns = g.cells(out_height, out_width)
        stored = out_height * out_width if g.stores_pixels else 0
        plan.require_32_bit_counts(rows * columns, stored, out_height, out_width, *size)
        band_rows = self.band_rows(plan)
        tiles = cdiv(cdiv(rows, band_rows) * columns, g.block_m)
        if g.in_place:  # with no scales to read, any buffer will do for them
            packed = packing.Packed(plan.input, plan.input, 1.0)
        else:
            packed = packing.pack_input(plan, self._format)
        unscale = self._unscale / (out_depth[0] * packed.slice_scale if out_depth else 1)
        plan.launch(
            core._transposed_convolution, batch * tiles * g.roles,
            packed.pixels, packed.unscale, self._weight, self._shift, out, unscale, multiplier,
            *size[-2:], out_height, out_width, columns, band_rows, tiles,
            G=g, EPILOGUE=self._epilogue.function, **self._options,
        )  # fmt: skip


def _in_steps(weight: Tensor, g: Geometry) -> Tensor:
    """(channels, out, kh, kw) to (row phase, column group, block, step, block_n, block_k)."""
    spare = g.blocks * g.block_c - g.out_channels
    weight = pad(weight, (0, -g.kernel_w % g.stride_w if g.columns > 1 else 0, 0, 0, 0, spare))
    phases = []
    for py, px in itertools.product(range(g.stride_h), range(g.column_groups)):
        taps = weight[:, :, py :: g.stride_h, px :: g.column_groups]
        together = g.stride_w // g.column_groups
        taps = taps.reshape(*taps.shape[:3], taps.shape[3] // together, together)
        # To (column of taps, from the last; row of taps and channel; output channel and phase).
        taps = pad(taps, (0, g.columns - together)).flip(3).permute(3, 2, 0, 1, 4)
        taps = taps.flatten(3).flatten(1, 2)
        matrix = weight.new_zeros((g.steps * g.block_k, g.blocks * g.block_n))
        start = 0
        for index, column in enumerate(taps):
            matrix[start : start + len(column)] = column
            start += len(column) + (-len(column) % g.block_k if g.ragged and index == 0 else 0)
        phases.append(matrix.view(g.steps, g.block_k, g.blocks, g.block_n).permute(2, 0, 3, 1))
    return torch.stack(phases).contiguous()
