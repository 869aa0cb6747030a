// What a block of any of the three kernels does: keep its weights, and turn pixels into float16.
//
// An image is a line of "cells": its rows end to end, with cells of zeros after each. A tap is then
// a fixed distance along the line. A "strip" is a stretch of it in shared memory, as
// [channel / 8][cell][channel % 8], which the tensor cores read at each tap's offset.
#pragma once
#include "elements.cuh"

using i64 = long long;

constexpr int kThreads = 128 * GROUPS;
constexpr int kCellBytes = 16;  // 8 channels

DEVICE float infinity() { return __int_as_float(0x7f800000); }

// The shuffle shows the compiler that a warp agrees on it.
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

template <int kBytes>
struct Layer {
  alignas(128) char weights[kBytes];
  alignas(16) float shifts[128];  // added to each output channel
  Signal copied;

  // By the first `threads` of the block.
  DEVICE void load(const char* weight_source, const float* shift_source, int count, int threads) {
    if (threadIdx.x == 0) {
      copied.expect(2);
      copied.arrive_after_copying(shifts, shift_source, count * sizeof(float));
      copied.arrive_after_copying(weights, weight_source, kBytes);
    }
    barrier(0, threads);
  }

  DEVICE void await_weights() { copied.await(0); }
};

// kCount channels of one pixel, from `first` on, `plane` values apart.
template <int kCount, bool kPastL1 = false, class Bits>
DEVICE void load_channels(float* values, const Bits* pixel, i64 plane, int first, bool inside) {
  pixel += first * plane;
  Bits loaded[kCount];  // widened afterwards, so that all are in flight at once
#pragma unroll
  for (int i = 0; i < kCount; ++i, pixel += plane) {
    const bool exists = inside && (CHANNELS == 2 * kCount || first + i < CHANNELS);
    if constexpr (kPastL1) loaded[i] = exists ? load_with_line(pixel) : 0;
    else loaded[i] = exists ? __ldg(pixel) : 0;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = ELEMENT::widen(loaded[i]);
}

// The bits of the largest finite magnitude in a warp.
template <int kCount>
DEVICE unsigned warp_peak(const float (&values)[kCount]) {
  float peak = 0;
#pragma unroll
  for (float value : values) peak = fmaxf(peak, fabsf(value));
  if (peak == infinity()) {
    peak = 0;
#pragma unroll
    for (float value : values) peak = fmaxf(peak, fabsf(value) < infinity() ? fabsf(value) : 0);
  }
  return __reduce_max_sync(~0u, __float_as_uint(peak));
}

// The power of two that takes the largest of some warps' peaks into [2^14, 2^15).
struct Scale {
  int exponent;

  template <int kWarps>
  DEVICE explicit Scale(const unsigned (&peaks)[kWarps]) {
    unsigned peak = 0;
#pragma unroll
    for (unsigned each : peaks) peak = max(peak, each);
    exponent = min(14 + 127 - static_cast<int>(peak >> 23), 126);
  }

  DEVICE float inverse() const { return __int_as_float((127 - exponent) << 23); }

  DEVICE uint4 eight_halves(const float* values) const {
    const float factor = __int_as_float((127 + exponent) << 23);
    const auto pair = [&](int i) { return to_halves(values[i] * factor, values[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};
