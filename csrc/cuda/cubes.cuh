// Values to the cubic element type's codes: what fp8comm/kernels/cubic.py computes, without a
// search. The hardware's rough cube root names two codes, and an exact comparison picks one.
#pragma once

#include "codec/cubic.h"
#include "cuda/warp.cuh"

namespace fp8comm::cuda {

// From here on, a float's last place is one code. Just below, it is half of one.
constexpr float kCodeAnchor = 0x1p23f * kRootStep;

// Its error is about a millionth, and the callers can bear 0.3%. It is 0 for a subnormal size.
FP8COMM_DEVICE float rough_cube_root(float size) {
  return approximate_exp2(approximate_log2(size) * (1.0f / 3));
}

// For a size below the midpoint of the codes 127 and 128. Ties go up.
FP8COMM_DEVICE uint32_t nearest_cube(float size) {
  constexpr float kAnchor = kCodeAnchor - kRootStep / 2;
  const float counted = rough_cube_root(size) + kAnchor, between = counted - kAnchor;
  const float beyond = fmaf(-between, fmaf(between, between, kMidpointBend), size);
  return to_bits(counted) - to_bits(kAnchor) + (static_cast<int32_t>(to_bits(beyond)) >> 31);
}

// One of the two codes around a size: the upper one if the way there exceeds `die` times 2^-32.
FP8COMM_DEVICE uint32_t random_cube(float size, float die) {
  size = fminf(size, kTopLevel);
  float counted = rough_cube_root(size) + kCodeAnchor;
  if (cube(counted - kCodeAnchor) > size) counted -= kRootStep;
  const float lower = counted - kCodeAnchor;
  // The gap to the next level, times 2^-32. Neither it nor the lower level is rounded.
  constexpr float kUnit = 0x1p-32f * kRootStep;
  const float gap =
      fmaf(fmaf(lower, 3 * kUnit, 3 * kUnit * kRootStep), lower, kUnit * kRootStep * kRootStep);
  const float excess = fmaf(-lower * lower, lower, size);
  return to_bits(counted) - to_bits(kCodeAnchor) + (to_bits(gap * die - excess) >> 31);
}

// The codes of four values in two's complement, given `size_code(i)` for each one's magnitude.
template <typename SizeCode>
FP8COMM_DEVICE uint32_t signed_codes(const float* values, SizeCode size_code) {
  uint32_t sizes = 0;
#pragma unroll
  for (int i = 3; i >= 0; --i) sizes = sizes * 256 + size_code(i);
  constexpr uint32_t kHighBits = 0x80808080u;  // They keep a byte from borrowing from the next.
  const uint32_t negated = (kHighBits - sizes) ^ kHighBits;
  const uint32_t is_negative =
      __byte_perm(sign_bytes(values[0], values[1]), sign_bytes(values[2], values[3]), 0x5410);
  return (negated & is_negative) | (sizes & ~is_negative);
}

}  // namespace fp8comm::cuda
