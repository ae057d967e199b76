// What nvcc gives device code, for a host compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "shim.h"

#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __forceinline__ inline  // Instrumenting one copy of each function takes far less time.
#define __launch_bounds__(...)
#define __grid_constant__
#define __CUDA_ARCH_LIST__ 800, 890, 900
#define FP8COMM_HARDWARE_FP8 (shim_state.capability >= 89)
#if __has_include(<cuda_fp4.h>)
#define FP8COMM_HARDWARE_FP4 (shim_state.capability >= 100)
#endif

using std::max;
using std::min;

inline void __syncthreads(int line = __builtin_LINE()) {
  shim::meet({shim::Meeting::kBlockBarrier, line});
}

inline void __syncwarp(uint32_t mask = ~0u, int line = __builtin_LINE()) {
  shim::meet({shim::Meeting::kWarpBarrier, line}, mask);
}

template <typename T>
T __shfl_sync(uint32_t mask, T value, int lane, int line = __builtin_LINE()) {
  uint32_t bits;
  static_assert(sizeof value == sizeof bits);
  memcpy(&bits, &value, sizeof bits);
  const shim::Offers& offers = shim::meet({shim::Meeting::kExchange, line}, mask, bits);
  memcpy(&value, &offers[lane % shim::kLanes], sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, line);
}

inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value, int line = __builtin_LINE()) {
  return shim::largest(shim::meet({shim::Meeting::kExchange, line}, mask, value));
}

inline int __any_sync(uint32_t mask, int predicate, int line = __builtin_LINE()) {
  return __reduce_max_sync(mask, predicate != 0, line);
}

inline void atomicMax(int* address, int value) { *address = max(*address, value); }

inline void atomicOr(uint32_t* address, uint32_t bits) { *address |= bits; }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline float __saturatef(float value) { return value > 0.0f ? min(value, 1.0f) : 0.0f; }

inline int __float2int_rd(float value) { return static_cast<int>(floorf(value)); }

// The C library declares functions of both names.
#define __log2f shim_log2f
#define __exp2f shim_exp2f

inline float __log2f(float value) {
  return log2(std::isnormal(value) ? double{value} : 0.0) + shim_state.log2_error * 0x1p-20;
}

inline float __exp2f(float value) {
  return exp2(double{value}) * (1 + shim_state.exp2_error * 0x1p-20);
}

inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }

inline float __fmaf_ru(float a, float b, float c) {
  // The product is exact, and Knuth's two-sum finds what the addition loses.
  const double product = double{a} * b, sum = product + c, part = sum - product;
  const double lost = (product - (sum - part)) + (c - part);
  const float nearest = static_cast<float>(sum);
  return nearest < sum || (nearest == sum && lost > 0) ? nextafterf(nearest, INFINITY) : nearest;
}

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}

inline uint32_t __funnelshift_rc(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> min(shift, 32u);
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
