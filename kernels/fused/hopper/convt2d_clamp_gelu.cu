// A cell of the (H + 1) x (W + 1) grid makes two output rows of one "pair" of values each.
//
// Two warpgroups convert strips, and two take turns at the tensor cores, one for each output row.
// The weights are the left operand, so a thread gets two neighbouring pairs, and four threads store
// 8 pairs straight from their sums. A store of part of a sector is slow. So a product takes only
// channels that are 4 apart, whose planes are aligned alike, and starts at the cell that puts its
// stores on bounds of 8 pairs. Rows keep that alignment, as `pitch` is 2 * (W + 1) modulo 8.
//
// A sector at a row's end may still get its parts from two blocks. They merge only if both reach L2
// before it is evicted, so tiles come from an atomic counter, which keeps neighbours close in time.
#include "block.cuh"

constexpr int kTileCells = 120;
constexpr int kMargin = 8;  // cells before a tile: 7 for the alignment, and 1 for the left taps
constexpr int kWindow = kMargin + kTileCells;
constexpr int kStripCells = 2 * kWindow;  // a window, after that of the row above; they may overlap
constexpr int kLoaders = kStripCells;
constexpr int kTapBytes = 64 * 64 * 2;                  // 64 inputs, for 32 channels x 2 columns
constexpr int kRoles = (OUT_CHANNELS + 127) / 128 * 2;  // a block has 2 channels of every 4
static_assert(kThreads == kLoaders + 2 * 128);

using Pair = decltype(ELEMENT::pack(0, 0));
constexpr int kPlacesPerByte = 8 / sizeof(Pair);

enum Barrier { kAgreed = 1, kTurn };  // a turn for each row
enum Store { kBothPairs = 1, kFirstPair = 2, kSecondPair = 4 };

struct Stage {
  alignas(128) uint4 strip[8][kStripCells];
  unsigned places[kWindow];  // for a cell and the one before it: 8 x pairs from `origin`, + a Store
  i64 origin;                // in pairs, for channel 0 and the upper output row
  float unscale;
  int next_tile;
  Signal full, empty;
};

// What the loaders agree on before they convert a strip.
struct Agreement {
  alignas(16) unsigned peaks[kLoaders / 32];
  int next_tile;
};

struct Shared {
  Stage stage;  // one is enough, as the next waits in the loaders' registers
  Agreement agreements[2];
  Layer<4 * 4 * kTapBytes> layer;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Image {
  int height, width, pitch;

  DEVICE int row_pairs() const { return width + 1; }
  DEVICE i64 plane_pairs() const { return 2ll * (height + 1) * row_pairs(); }
  DEVICE i64 pair_of(unsigned cell) const {
    return cell + cell / pitch * (2ll * row_pairs() - pitch);
  }
  DEVICE int window_start() const { return min(pitch, kWindow); }  // in a strip
  DEVICE int loaders() const { return (window_start() + kWindow + 31) / 32 * 32; }
  DEVICE unsigned tiles() const {
    return ((height + 1u) * pitch + kMargin - 1 + kTileCells - 1) / kTileCells;
  }
};

// Like gelu_of_nonpositive in arithmetic.py. The multiplier rides in the polynomial's last term.
DEVICE float activate(float v, float log2_multiplier) {
  constexpr float terms[] = {LOG2_PHI};
  constexpr int kLast = sizeof(terms) / sizeof(float) - 1;
  v = min_keeping_nan(v, 0.0f);
  float p = terms[0];
#pragma unroll
  for (int i = 1; i < kLast; ++i) p = p * v + terms[i];
  return (NEGATE ? -v : v) * fast_exp2(p * v + (terms[kLast] + log2_multiplier));
}

// A thread converts one cell. Returns the block's next tile.
DEVICE int fill_stage(Shared& shared, int step, const Element* x, const Image& image,
                      unsigned tile, int* counter) {
  const int drawn = threadIdx.x == 0 ? atomicAdd(counter, 1) : 0;
  const auto [height, width, pitch] = image;
  const i64 sample = tile / image.tiles(), plane = height * width;
  const i64 first = tile % image.tiles() * i64{kTileCells} - kMargin;
  const int place = static_cast<int>(threadIdx.x) - image.window_start();
  const i64 cell = first + (place >= 0 ? place : static_cast<int>(threadIdx.x) - pitch);
  const unsigned y = static_cast<unsigned>(cell) / pitch, column = cell - y * pitch;
  const bool used = place < kWindow;

  float values[64];
  load_channels<64>(values, x + sample * CHANNELS * plane + (y * width + column), plane, 0,
                    used && cell >= 0 && y < height && column < width);
  const unsigned peak = warp_peak(values);
  Agreement& agreed = shared.agreements[step % 2];
  if (threadIdx.x % 32 == 0) agreed.peaks[threadIdx.x / 32] = peak;
  if (threadIdx.x == 0) agreed.next_tile = gridDim.x / kRoles + drawn;
  barrier(kAgreed, image.loaders());
  const Scale scale(agreed.peaks);
  uint4 halves[8];
#pragma unroll
  for (int chunk = 0; chunk < 8; ++chunk) halves[chunk] = scale.eight_halves(values + 8 * chunk);

  Stage& stage = shared.stage;
  stage.empty.await(step - 1);
#pragma unroll
  for (int chunk = 0; chunk < 8; ++chunk) stage.strip[chunk][threadIdx.x] = halves[chunk];
  const i64 origin = image.pair_of(first > 0 ? first : 0);
  if (used && place >= 0) {
    const int store = cell < 0 || y > height ? 0
                      : column == 0          ? kSecondPair
                      : column <= width      ? kBothPairs
                      : column == width + 1  ? kFirstPair
                                             : 0;
    stage.places[place] = (image.pair_of(cell) - origin) * 8 + store;
  }
  if (threadIdx.x == 0) {
    stage.origin = sample * OUT_CHANNELS * image.plane_pairs() + origin - 1;
    stage.unscale = scale.inverse();
    stage.next_tile = agreed.next_tile;
  }
  show_to_tensor_cores();
  stage.full.arrive();
  return agreed.next_tile;
}

// sums[4 * j + 2 * column + e] is for the window's cell `start + 8 * j + lane % 4 * 2 + e`.
DEVICE void multiply_taps(float (&sums)[kTileCells / 2], const char* weights, const Stage& stage,
                          const Image& image, int start) {
  const auto taps = descriptor(shared_address(weights), 64);
  const auto cells =
      descriptor(shared_address(stage.strip) + (start - 1) * kCellBytes, kStripCells);
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    const int dy = step / 8, dx = step / 4 % 2, chunk = step % 4 * 2;
    multiply(sums, taps + step * (kTapBytes / 4 / kCellBytes),
             cells + (1 - dy) * image.window_start() + (1 - dx + chunk * kStripCells), step > 0);
  }
}

KERNEL(kThreads)
convt2d_clamp_gelu(const Element* __restrict__ x, int* counters, const char* weights,
                   const float* shifts, Pair* __restrict__ out, float weight_unscale,
                   float log2_multiplier, int tiles, int height, int width, int pitch) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  auto& layer = shared.layer;
  Stage& stage = shared.stage;
  const Image image{height, width, pitch};
  const int role = blockIdx.x % kRoles, first_tile = blockIdx.x / kRoles;
  const int row = warpgroup() - kLoaders / 128;
  if (threadIdx.x == 0) {
    stage.full.expect(image.loaders());
    stage.empty.expect(2 * 128);
    for (Agreement& agreed : shared.agreements) agreed = {};  // for the warps that load nothing
  }
  layer.load(weights + role * sizeof(layer.weights), shifts + role / 2 * 128, 128, kThreads);
  if (row < 0) {
    await_earlier_kernel();  // which clears the counters
    if (threadIdx.x >= image.loaders()) return;
    for (int tile = first_tile, step = 0; tile < tiles; ++step) {
      tile = fill_stage(shared, step, x, image, tile, counters + role);
    }
    return;
  }

  if (row == 1) arrive(kTurn, 2 * 128);
  layer.await_weights();
  const i64 plane = image.plane_pairs();
  const int channel = role / 2 * 128 + threadIdx.x % 128 / 4 * 4 + role % 2 * 2;
  Pair* const own = out + channel * plane + row * image.row_pairs();

  for (int tile = first_tile, step = 0; tile < tiles; ++step) {
    stage.full.await(step);
    const float unscale = weight_unscale * stage.unscale;
    Pair* target = own + stage.origin;
    tile = stage.next_tile;
#pragma unroll 1  // or the compiler would keep two sets of sums, and spill
    for (int part = 0; part < 2; ++part, target += plane) {
      const int start = kMargin - ((role % 2 * 2 + part) * plane + row * image.row_pairs() & 7);
      float sums[kTileCells / 2];
      barrier(kTurn + row, 2 * 128);
      begin_products();
      multiply_taps(sums, layer.weights + (2 * part + row) * 4 * kTapBytes, stage, image, start);
      arrive(kTurn + 1 - row, 2 * 128);

      const float shift = layer.shifts[channel % 128 + part];
      const bool exists = OUT_CHANNELS % 128 == 0 || channel + part < OUT_CHANNELS;
      const unsigned* table = stage.places + start + threadIdx.x % 4 * 2 + 1;
      unsigned places[kTileCells / 8];
#pragma unroll
      for (int j = 0; j < kTileCells / 8; ++j) places[j] = exists ? table[8 * j] : 0;
      finish_products(sums);
      if (part == 1) stage.empty.arrive();

#pragma unroll
      for (int j = 0; j < kTileCells / 8; ++j) {
        const auto result = [&](int i) {
          return activate(sums[4 * j + i] * unscale + shift, log2_multiplier);
        };
        const float4 pairs = {result(0), result(2), result(1), result(3)};
        char* const place = reinterpret_cast<char*>(target) + places[j] / kPlacesPerByte;
        const auto to = [&](Store store) { return place - store / kPlacesPerByte; };
        store_if(places[j] & kBothPairs, to(kBothPairs), ELEMENT::pack(pairs));
        store_if(places[j] & kFirstPair, to(kFirstPair), ELEMENT::pack(pairs.x, pairs.y));
        store_if(places[j] & kSecondPair, to(kSecondPair) + sizeof(Pair),
                 ELEMENT::pack(pairs.z, pairs.w));
      }
    }
  }
}
