// What the lanes of a warp do together, and the instructions that CUDA C++ has no name for.
#pragma once

#include <cuda_runtime.h>

#include "codec/floats.h"
#include "cuda/layout.h"

#define FP8COMM_DEVICE __device__ __forceinline__

namespace fp8comm::cuda {

constexpr uint32_t kAllLanes = 0xFFFFFFFFu;

// As a launch bound, this leaves each thread so many of an SM's registers.
constexpr int threads_with(int registers) { return 65536 / registers / 128 * 128; }

FP8COMM_DEVICE int lane() { return threadIdx.x % kLanes; }

// The broadcast tells the compiler that all lanes agree, which makes branches and addresses cheap.
FP8COMM_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0); }

FP8COMM_DEVICE int slot_at(int step) { return step * kLanes + lane(); }

// The maximum over the lanes whose numbers differ only in `bits`.
FP8COMM_DEVICE float max_over_lanes(float value, int bits) {
#pragma unroll 1
  for (; bits != 0; bits &= bits - 1) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bits & -bits));
  }
  return value;
}

FP8COMM_DEVICE float max_over_warp(float magnitude) {
  return from_bits(__reduce_max_sync(kAllLanes, to_bits(magnitude)));
}

FP8COMM_DEVICE float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a ? from_bits(kNanBits) : a > b ? a : b;
#endif
}

FP8COMM_DEVICE float min_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a ? from_bits(kNanBits) : a < b ? a : b;
#endif
}

FP8COMM_DEVICE float clamp_or_nan(float value, float limit) {
  return min_or_nan(max_or_nan(value, -limit), limit);
}

// Off by at most 2^-22 or two units in the last place. Subnormal values count as 0.
FP8COMM_DEVICE float approximate_log2(float value) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return __log2f(value);
#endif
}

// Off by at most two units in the last place.
FP8COMM_DEVICE float approximate_exp2(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return __exp2f(value);
#endif
}

// The low two bytes of the result, each filled with one value's sign bit.
FP8COMM_DEVICE uint32_t sign_bytes(float low, float high) {
  uint32_t bytes = (to_bits(low) >> 31) * 0xFF | (to_bits(high) >> 31) * 0xFF00;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, 0xFB;" : "=r"(bytes) : "r"(to_bits(low)), "r"(to_bits(high)));
#endif
  return bytes;
}

// Keeps nvcc from taking an address in global memory apart, and adding it up again at each use.
FP8COMM_DEVICE uint8_t* in_register(uint8_t* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// Unlike a shift, this becomes part of the instruction that uses it.
FP8COMM_DEVICE uint16_t half_of(uint32_t word, int half) {
  uint16_t low = word, high = word >> 16;
#ifdef __CUDA_ARCH__
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
#endif
  return half == 0 ? low : high;
}

// A signed byte's value. As with `half_of`, picking the byte takes no instruction.
FP8COMM_DEVICE float byte_as_float(uint32_t word, int byte) {
#ifdef __CUDA_ARCH__
  asm("bfe.s32 %0, %0, %1, 8;" : "+r"(word) : "r"(8 * byte));
  return static_cast<int32_t>(word);
#else
  return static_cast<int8_t>(word >> 8 * byte);
#endif
}

// One instruction, which nvcc would turn into three if `a` is masked and `b` is a power of two.
FP8COMM_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
  asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  return a * b + c;
#endif
}

// As an assignment, nvcc may split it in four to share code between branches.
FP8COMM_DEVICE void store_shared(uint4& place, uint4 words) {
#ifdef __CUDA_ARCH__
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(&place))),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
#else
  place = words;
#endif
}

}  // namespace fp8comm::cuda
