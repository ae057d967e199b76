// What the lanes of a warp do together, and two instructions that CUDA C++ has no name for.
#pragma once

#include <cuda_runtime.h>

#include "codec/floats.h"
#include "cuda/layout.h"

#define FP8COMM_DEVICE __device__ __forceinline__

namespace fp8comm::cuda {

constexpr uint32_t kAllLanes = 0xFFFFFFFFu;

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
  return a != a || a > b ? a : b;
#endif
}

FP8COMM_DEVICE float min_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a < b ? a : b;
#endif
}

}  // namespace fp8comm::cuda
