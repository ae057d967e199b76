// Stochastic rounding, as fp8comm/kernels/stochastic.py defines it.
#pragma once

#include "codec/elements.h"

namespace fp8comm {

template <typename Bits>
FP8COMM_INLINE Bits xorshift(Bits bits) {
  return bits ^ (bits >> 16);
}

template <typename Bits>
FP8COMM_INLINE Bits scramble(Bits bits) {
  bits = bits * 0x85EBCA6Bu;
  return (bits ^ (bits >> 13)) * 0xC2B2AE35u;
}

// MurmurHash3's 32-bit finalizer, on a uint32_t or a vector of them.
template <typename Bits>
FP8COMM_INLINE Bits mix(Bits bits) {
  return xorshift(scramble(xorshift(bits)));
}

// A multiple of 2^-24 in [0, 1).
FP8COMM_INLINE float uniform(uint64_t key, uint64_t index) {
  const uint32_t low = static_cast<uint32_t>(index) + static_cast<uint32_t>(key);
  const uint32_t high = static_cast<uint32_t>(index >> 32) + static_cast<uint32_t>(key >> 32);
  return static_cast<float>(mix(mix(low) ^ high) >> 8) * 0x1p-24f;
}

}  // namespace fp8comm
