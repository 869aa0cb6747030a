// For the kernels that reduce over output channels. A warpgroup converts 64 cells of each row that
// it needs, and multiplies them itself. The products of the last cell or two read past the strip,
// and are dropped.
#pragma once
#include "block.cuh"

constexpr int kCells = 64;
constexpr int kChunkBytes = kCells * kCellBytes;

struct Thread {
  int group, warp, lane;
  int cell, half;  // its share of loading a strip

  DEVICE Thread()
      : group(warpgroup()),
        warp(threadIdx.x / 32 % 4),
        lane(threadIdx.x % 32),
        cell(threadIdx.x % kCells),
        half(threadIdx.x / kCells % 2) {}

  // sums[4 * j + 2 * h + e] belongs to cell `product_cell() + 8 * h` and output
  // `product_output() + 8 * j + e`.
  DEVICE int product_cell() const { return 16 * warp + lane / 4; }
  DEVICE int product_output() const { return lane % 4 * 2; }

  DEVICE void sync_group() const { barrier(1 + group, 128); }
};

// Returns the inverse of the strip's scale. A thread has kRun neighbouring chunks of each part of
// the strip.
template <int kRun, int kCount>
DEVICE float store_strip(const Thread& me, unsigned (&peaks)[4], char* strip,
                         const float (&values)[kCount]) {
  const unsigned peak = warp_peak(values);
  if (me.lane == 0) peaks[me.warp] = peak;
  me.sync_group();  // which also says that no one still reads the last strip
  const Scale scale(peaks);
  strip += me.half * kRun * kChunkBytes + me.cell * kCellBytes;
#pragma unroll
  for (int chunk = 0; chunk < kCount / 8; ++chunk) {
    *reinterpret_cast<uint4*>(strip + (chunk / kRun * kRun + chunk) * kChunkBytes) =
        scale.eight_halves(values + 8 * chunk);
  }
  show_to_tensor_cores();
  me.sync_group();
  return scale.inverse();
}

// One tap: kChannels of the strip from `pixels` on, times weights laid out like a strip.
template <int kChannels, int kCount>
DEVICE void multiply_tap(float (&sums)[kCount], unsigned pixels, unsigned weights, bool add) {
  const auto cells = descriptor(pixels, kCells), taps = descriptor(weights, 2 * kCount);
#pragma unroll
  for (int chunk = 0; chunk < kChannels / 8; chunk += 2) {
    multiply(sums, cells + chunk * kCells, taps + chunk * 2 * kCount, add || chunk > 0);
  }
}
