// Stochastic rounding, as fp8comm/kernels/stochastic.py defines it.
#pragma once

#include <cmath>

#include "codec/elements.h"

namespace fp8comm {

// MurmurHash3's 32-bit finalizer, on a uint32_t or a vector of them.
template <typename Bits>
FP8COMM_INLINE Bits mix(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  return bits ^ (bits >> 16);
}

// A multiple of 2^-24 in [0, 1).
FP8COMM_INLINE float uniform(uint64_t key, uint64_t index) {
  const uint32_t low = static_cast<uint32_t>(index) + static_cast<uint32_t>(key);
  const uint32_t high = static_cast<uint32_t>(index >> 32) + static_cast<uint32_t>(key >> 32);
  return static_cast<float>(mix(mix(low) ^ high) >> 8) * 0x1p-24f;
}

// Clamps to ±MAX, then moves to one of the two codes around, the nearer one more often.
FP8COMM_INLINE float snap(Element element, float scaled, float dice) {
  const Grid grid = grid_of(element);
  const float size = at_most(from_bits(magnitude_bits(scaled)), grid.max);
  const int exponent = static_cast<int>(to_bits(size) >> 23) - 127;
  const int step = (exponent < grid.min_exponent ? grid.min_exponent : exponent) - grid.mantissa;
  const float steps = size * power_of_two(-step);
  const float below = floorf(steps);
  const float snapped = (steps - below > dice ? below + 1.0f : below) * power_of_two(step);
  return from_bits(to_bits(snapped) | (to_bits(scaled) & kSignBit));
}

}  // namespace fp8comm
