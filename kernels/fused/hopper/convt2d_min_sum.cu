// Per cell, and for each of its two output columns, the channel minima of its two output rows,
// added.
//
// Left alone, all four warpgroups would load together and then multiply together. So they start
// their products in turn, each when the one before it has issued 3 of its 9 taps.
#include "strips.cuh"

constexpr int kTileCells = kCells - 1;
constexpr int kRowBytes = 8 * kChunkBytes;
constexpr int kTapBytes = 64 * 128 * 2;
constexpr int kTurn = 1 + GROUPS;  // the first of a barrier for each warpgroup

struct Shared {
  char strips[GROUPS][2 * kRowBytes];
  Layer<9 * kTapBytes> layer;
  alignas(16) unsigned peaks[GROUPS][4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The thread's `cell` and the one below it.
DEVICE float load_two_rows(const Thread& me, Shared& shared, const Element* image, unsigned cell,
                           int height, int width) {
  const int y = cell / (width + 1u), x = cell - y * (width + 1);
  float values[64];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    load_channels<32>(values + 32 * row, image + i64{y + row} * width + x, i64{height} * width,
                      32 * me.half, y + row < height && x < width);
  }
  return store_strip<4>(me, shared.peaks[me.group], shared.strips[me.group], values);
}

KERNEL(kThreads)
convt2d_min_sum(const Element* __restrict__ x, const char* weights, const float* bias,
                float* __restrict__ out, float weight_unscale, int tiles, int height, int width,
                int out_height) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Thread me;
  shared.layer.load(weights, bias, 128, kThreads);
  const int pitch = width + 1, cells = height * pitch;
  const int sample_tiles = (cells + kTileCells - 1) / kTileCells;
  const unsigned pixels = shared_address(shared.strips[me.group]);
  const unsigned taps = shared_address(shared.layer.weights);
  // Tiles are dealt in the same order, so none waits for one that has run out.
  const int next_turn = kTurn + (me.group + 1) % GROUPS;
  if (next_turn == kTurn) arrive(kTurn, 2 * 128);

  for (int tile = blockIdx.x + me.group * gridDim.x; tile < tiles; tile += GROUPS * gridDim.x) {
    const i64 sample = tile / sample_tiles;
    const int first = tile % sample_tiles * kTileCells;
    const float unscale =
        weight_unscale * load_two_rows(me, shared, x + sample * CHANNELS * height * width,
                                       first + me.cell, height, width);
    shared.layer.await_weights();
    // Asks L2 for the next strip. Every eighth pixel of each channel reaches all of its sectors.
    if (const int next = tile + GROUPS * gridDim.x; next < tiles) {
      const int start = next % sample_tiles * kTileCells, plane = height * width;
      const int pixel = min(start - start / pitch + me.cell / 8 * 8, plane - 1);
      const Element* image = x + i64{next / sample_tiles} * CHANNELS * plane;
#pragma unroll
      for (int i = 0, channel = me.cell % 8 + 8 * me.half; i < 4; ++i, channel += 16) {
        if (channel < CHANNELS) prefetch(image + i64{channel} * plane + pixel);
      }
    }
    // Four lanes share two cells, and each keeps one output column of one.
    const int own_h = me.lane / 2 % 2, own_px = me.lane % 2;
    const int place = me.product_cell() + 8 * own_h, cell = first + place;
    float total = 0, shifts[32];  // in registers, since the products keep shared memory busy
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      shifts[i] = shared.layer.shifts[me.product_output() + i / 2 * 8 + i % 2];
    }
    barrier(kTurn + me.group, 2 * 128);
#pragma unroll 1  // or the compiler would keep two sets of sums, and spill
    for (int phase = 0; phase < 4; ++phase) {
      const int py = phase / 2, px = phase % 2;
      float sums[64];
      const auto add_tap = [&](int dy, int dx, bool add) {
        const int tap = (1 + py - 2 * dy) * 3 + 1 + px - 2 * dx;
        multiply_tap<64>(sums, pixels + dy * kRowBytes + dx * kCellBytes, taps + tap * kTapBytes,
                         add);
      };
      begin_products();
      add_tap(0, 0, false);
#pragma unroll 1
      for (int step = 1; step < (1 + py) * (1 + px); ++step) add_tap(step >> px, step & px, true);
      if (phase == 1) arrive(next_turn, 2 * 128);
      finish_products(sums);

#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const float value = sums[i] * unscale + shifts[i / 4 * 2 + i % 2];
        sums[i % 4] = i < 4 ? value : min_keeping_nan(sums[i % 4], value);
      }
      const float least[] = {min_keeping_nan(sums[0], sums[1]), min_keeping_nan(sums[2], sums[3])};
      float own = min_keeping_nan(own_h ? least[1] : least[0],
                                  __shfl_xor_sync(~0u, own_h ? least[0] : least[1], 2));
      own = min_keeping_nan(own, __shfl_xor_sync(~0u, own, 1));
      if (px == own_px && (py == 0 || cell < out_height / 2 * pitch)) total += own;
    }
    if (place < kTileCells && cell < cells) out[2 * (sample * cells + cell) + own_px] = total;
  }
}
