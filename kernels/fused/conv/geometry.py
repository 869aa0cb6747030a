"""All that the core knows when it is compiled. Sizes of the input are not part of it."""

import math
from dataclasses import dataclass

from ..launch import cdiv


@dataclass(frozen=True)
class Geometry:
    """Output `stride * cell + phase - padding` takes tap `phase + stride * d` of input `cell - d`.

    So each pair of a row phase and a column phase is a dense convolution over the cells.
    """

    channels: int  # of a packed pixel
    out_channels: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    scaled: bool  # whether the packed samples have scales to undo
    reduces_channels: bool  # if so, one program goes through every block of output channels
    stores_pixels: bool  # if not, a program goes down a band of rows
    in_place: bool = False  # whether it reads the input itself, and nothing is packed

    # A tile is `block_m` cells by `block_n` pairs of an output channel and a column phase.
    block_m: int = 0
    block_n: int = 0
    block_k: int = 0
    columns: int = 1  # one column phase, or all of them, rounded up to a power of two

    @property
    def block_c(self) -> int:
        return self.block_n // self.columns

    @property
    def blocks(self) -> int:
        return cdiv(self.out_channels, self.block_c)

    @property
    def column_groups(self) -> int:
        return self.stride_w if self.columns == 1 else 1

    @property
    def roles(self) -> int:
        """The programs that share a tile of cells."""
        return self.stride_h * self.column_groups * (1 if self.reduces_channels else self.blocks)

    @property
    def ragged(self) -> bool:
        """Whether some of a tile's column phases lack the last column of taps."""
        return self.columns > 1 and self.kernel_w % self.stride_w != 0

    @property
    def stored_together(self) -> int:
        """Neighbours in a row that are aligned, and all exist or none, whatever the width."""
        return math.gcd(self.columns, self.stride_w, self.kernel_w, self.padding_w)

    @property
    def steps(self) -> int:
        """Of `block_k` products each, in the phase with the most taps."""
        column = cdiv(self.kernel_h, self.stride_h) * self.channels
        apart = self.block_k * cdiv(column, self.block_k) - column if self.ragged else 0
        return cdiv(cdiv(self.kernel_w, self.stride_w) * column + apart, self.block_k)

    @property
    def cache_key(self) -> str:
        """For Triton's cache on disk, which would not notice a change to the properties above."""
        derived = (self.block_c, self.blocks, self.column_groups, self.roles, self.ragged)
        return repr((self, *derived, self.stored_together, self.steps))

    def cells(self, out_height: int, out_width: int) -> tuple[int, int]:
        before = self.padding_w % self.stride_w if self.columns > 1 else 0
        return cdiv(out_height, self.stride_h), cdiv(before + out_width, self.stride_w)
