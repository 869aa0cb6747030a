// Every instruction that C++ cannot spell. The tests replace this file to run the kernels on a CPU.
#pragma once

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define DEVICE __device__ __forceinline__

extern __shared__ __align__(128) char shared_memory[];

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void barrier(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts toward a barrier without waiting at it.
DEVICE void arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// With no branch, so that the arithmetic of many stores can mingle.
#define STORE_IF(operands) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." operands "; }"
DEVICE void store_if(int wanted, char* target, float2 v) {
  asm volatile(STORE_IF("v2.f32 [%1], {%2, %3}")::"r"(wanted), "l"(target), "f"(v.x), "f"(v.y));
}

DEVICE void store_if(int wanted, char* target, unsigned v) {
  asm volatile(STORE_IF("b32 [%1], %2")::"r"(wanted), "l"(target), "r"(v));
}

DEVICE void store_if(int wanted, char* target, uint2 v) {
  asm volatile(STORE_IF("v2.b32 [%1], {%2, %3}")::"r"(wanted), "l"(target), "r"(v.x), "r"(v.y));
}

DEVICE void store_if(int wanted, char* target, float4 v) {
  asm volatile(STORE_IF("v4.f32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(target), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w));
}

DEVICE void prefetch(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Past L1, and asks L2 for the rest of the 128-byte line.
DEVICE float load_with_line(const float* pointer) {
  float value;
  asm volatile("ld.global.cg.L2::128B.f32 %0, [%1];" : "=f"(value) : "l"(pointer) : "memory");
  return value;
}

// For a kernel launched with STARTS_EARLY: until the one before it on the stream has finished.
DEVICE void await_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// What was stored before a thread counts up, others may load past L1 once they have seen the count.
DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE void await_count(const int* counter, int count) {
  for (int seen;; __nanosleep(200)) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen == count) return;
  }
}

DEVICE float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE unsigned to_halves(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE unsigned to_bfloats(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// A barrier in shared memory, at which those who wait do not count. Its phases alternate.
struct Signal {
  unsigned long long state;

  // By one thread, before a barrier that all its users pass.
  DEVICE void expect(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::
                     "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_after_copying(void* target, const void* source, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // Until this phase has ended. Phase -1 has ended from the start.
  DEVICE void await(int phase) {
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(shared_address(this)), "r"(phase & 1)
        : "memory");
  }
};

// Between a thread's stores to shared memory and the barrier after which tensor cores read them.
DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kCount>
DEVICE void finish_products(float (&sums)[kCount]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // no use may move above the wait
}

// An operand with no swizzle: rows 16 bytes apart, and the next 8 channels `rows` rows further on.
// Adding n moves it on by n rows.
using Descriptor = unsigned long long;
DEVICE Descriptor descriptor(unsigned address, int rows) {
  return 8ull << 32 | (address / 16 + (rows << 16));
}

#define FOUR(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SIXTEEN(c, i) FOUR(c, i), FOUR(c, i + 4), FOUR(c, i + 8), FOUR(c, i + 12)
#define SUMS_32(c) SIXTEEN(c, 0), SIXTEEN(c, 16)
#define SUMS_60(c) SUMS_32(c), SIXTEEN(c, 32), FOUR(c, 48), FOUR(c, 52), FOUR(c, 56)
#define SUMS_64(c) SUMS_60(c), FOUR(c, 60)
#define FIRST_32                                                                          \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_60                                                                           \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59"
#define WGMMA(n, operands, add) \
  "wgmma.mma_async.sync.aligned.m64n" n "k16.f32.f16.f16 " operands ", " add ", 1, 1, 0, 0;"
#define MULTIPLY(count, n, operands)                                                      \
  DEVICE void multiply(float (&sums)[count], Descriptor a, Descriptor b, bool add) {      \
    if (add) asm volatile(WGMMA(n, operands, "1") : SUMS_##count("+f") : "l"(a), "l"(b)); \
    else asm volatile(WGMMA(n, operands, "0") : SUMS_##count("=f") : "l"(a), "l"(b));     \
  }

// sums (+)= (64 rows of a) @ (n rows of b) over 16 channels, in the background.
MULTIPLY(32, "64", "{" FIRST_32 "}, %32, %33")
MULTIPLY(60, "120", "{" FIRST_60 "}, %60, %61")
MULTIPLY(64, "128", "{" FIRST_60 ", %60, %61, %62, %63}, %64, %65")
