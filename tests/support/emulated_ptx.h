// Each CUDA thread is a coroutine that runs until it must wait. That is the least even schedule
// there is, so a missing barrier shows as a wrong output.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define KERNEL(threads) static void
#define DEVICE inline
using std::max;
using std::min;

struct uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
alignas(128) static char shared_memory[SHARED_BYTES];

static ucontext_t scheduler, contexts[1024];
static struct { int waiting, generation; } barriers[16 + 32];  // the named ones, then the warps'

inline void arrive(int id, int threads) {
  if (++barriers[id].waiting == threads) barriers[id] = {0, barriers[id].generation + 1};
}

inline void barrier(int id, int threads) {
  const int generation = barriers[id].generation;
  arrive(id, threads);
  while (barriers[id].generation == generation) swapcontext(&contexts[threadIdx.x], &scheduler);
}

// A GPU faults on a vector that is not aligned.
template <class T>
T* aligned(T* pointer) {
  if (reinterpret_cast<size_t>(pointer) % sizeof(T)) abort();
  return pointer;
}

// What every lane of this warp passed.
template <class T>
const T* exchange(T value) {
  static T slots[2][1024];
  const int id = 16 + threadIdx.x / 32;
  T* turn = slots[barriers[id].generation % 2];
  turn[threadIdx.x] = value;
  barrier(id, 32);
  return turn + threadIdx.x / 32 * 32;
}

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return exchange(value)[lane]; }
inline float __shfl_xor_sync(unsigned, float value, int mask) {
  return exchange(value)[threadIdx.x % 32 ^ mask];
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* all = exchange(value);
  return *std::max_element(all, all + 32);
}
inline void __syncwarp() { exchange(0u); }
inline int atomicAdd(int* counter, int step) { return std::exchange(*counter, *counter + step); }
template <class T>
T __ldg(const T* pointer) { return *aligned(pointer); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

inline unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory;
}
template <class T>
void store_if(int wanted, char* target, T value) {
  if (wanted) *aligned(reinterpret_cast<T*>(target)) = value;
}
inline void prefetch(const void*) {}
inline float load_with_line(const float* pointer) { return *pointer; }
inline void await_earlier_kernel() {}
inline void count_up(int* counter) { ++*counter; }
inline void await_count(const int* counter, int count) {
  while (*counter != count) swapcontext(&contexts[threadIdx.x], &scheduler);
}
inline float min_keeping_nan(float a, float b) { return a != a || a < b ? a : b; }
inline float fast_exp2(float x) { return exp2f(x); }
inline unsigned to_halves(float first, float second) {
  const _Float16 pair[] = {static_cast<_Float16>(first), static_cast<_Float16>(second)};
  return std::bit_cast<unsigned>(pair);
}
inline unsigned to_bfloats(float first, float second) {
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + bits / 65536 % 2) / 65536;
  };
  return rounded(first) | rounded(second) << 16;
}
inline float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
struct Signal {
  short arrivals, missing, ended;
  void expect(int count) { arrivals = missing = count, ended = 0; }
  void arrive() {
    if (--missing == 0) missing = arrivals, ++ended;
  }
  void arrive_after_copying(void* target, const void* source, int bytes) {
    memcpy(target, source, bytes);
    arrive();
  }
  void await(int phase) {
    while ((ended ^ phase) % 2 == 0) swapcontext(&contexts[threadIdx.x], &scheduler);
  }
};
inline void show_to_tensor_cores() {}
inline void begin_products() {}
inline void finish_products(float*) {}

inline unsigned descriptor(unsigned address, int rows) { return address / 16 + (rows << 16); }

inline float operand(unsigned described, int row, int k) {
  static const auto table = [] {
    std::vector<float> values(65536);
    for (int i = 0; i < 65536; ++i) values[i] = std::bit_cast<_Float16, unsigned short>(i);
    return values;
  }();
  const char* halves = shared_memory + (described % 65536 + k / 8 * (described >> 16) + row) * 16;
  return table[reinterpret_cast<const unsigned short*>(halves)[k % 8]];
}

template <int kCount>
void multiply(float (&sums)[kCount], unsigned a, unsigned b, bool add) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  for (int i = 0; i < kCount; ++i) {
    const int row = 16 * warp + lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    float sum = add ? sums[i] : 0;
    for (int k = 0; k < 16; ++k) sum += operand(a, row, k) * operand(b, column, k);
    sums[i] = sum;
  }
}

template <class... Parameters>
void run_grid(void (*kernel)(Parameters...), int blocks, int threads, void** arguments) {
  static std::function<void()> call;
  static std::vector<bool> done;
  call = [&] {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      kernel(*static_cast<Parameters*>(arguments[kIndex])...);
    }(std::index_sequence_for<Parameters...>());
    done[threadIdx.x] = true;
  };
  static char stacks[1024][32 * 1024];
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    memset(shared_memory, 0xff, sizeof(shared_memory));  // NaN
    memset(barriers, 0, sizeof(barriers));
    done.assign(threads, false);
    for (int thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof(stacks[0])};
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], +[] { call(); }, 0);
    }
    while (std::count(done.begin(), done.end(), false)) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (!done[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
    }
  }
}
