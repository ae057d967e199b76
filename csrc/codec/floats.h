// Bits and conversions of the plain tensor's float types. Like all of codec/, it compiles for host
// and device, and must be built without fused multiply-add or flushing of subnormals.
#pragma once

#include <cstdint>
#include <cstring>

#include "codec/launch.h"

#ifdef __CUDACC__
#define FP8COMM_INLINE __host__ __device__ __forceinline__
#else
#define FP8COMM_INLINE inline __attribute__((always_inline))
#endif

namespace fp8comm {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfBits = 0x7F800000u;
constexpr uint32_t kNanBits = 0x7FC00000u;
constexpr uint32_t kMantissaBits = 0x007FFFFFu;
constexpr float kFloatMax = 0x1.fffffep127f;

FP8COMM_INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FP8COMM_INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Orders as the magnitude does, with Inf above every finite value and NaN above Inf.
FP8COMM_INLINE uint32_t magnitude_bits(float value) { return to_bits(value) & ~kSignBit; }
FP8COMM_INLINE bool is_finite(float value) { return magnitude_bits(value) < kInfBits; }
FP8COMM_INLINE float finite_or_zero(float value) { return is_finite(value) ? value : 0.0f; }

// Both keep NaN, as torch.clamp does and fminf does not.
FP8COMM_INLINE float at_most(float value, float limit) { return value > limit ? limit : value; }
FP8COMM_INLINE float clamp(float value, float limit) {
  return value < -limit ? -limit : at_most(value, limit);
}

// For exponents from -126 to 127.
FP8COMM_INLINE float power_of_two(int exponent) {
  return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
}

FP8COMM_INLINE constexpr int item_size(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kBytes ? 1 : 2;
}

FP8COMM_INLINE constexpr float largest_finite(DType dtype) {
  return dtype == DType::kFloat16 ? 65504.0f : dtype == DType::kBFloat16 ? 0x1.fep127f : kFloatMax;
}

// The code of the nearest value, ties to even, in a narrower float type whose smallest normal is
// 2^kMinExponent. `magnitude` is a finite float32's bits without the sign.
template <int kMantissa, int kMinExponent>
FP8COMM_INLINE uint32_t round_magnitude(uint32_t magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kSmallestNormal = static_cast<uint32_t>(kMinExponent + 127) << 23;
  // Adding a power of two whose last place is the type's step makes the adder do the rounding.
  const uint32_t exponent = magnitude < kSmallestNormal ? kSmallestNormal : magnitude & kInfBits;
  const uint32_t anchor = exponent + (kDropped << 23);
  const uint32_t steps = to_bits(from_bits(magnitude) + from_bits(anchor)) - anchor;
  return steps + ((exponent - kSmallestNormal) >> kDropped);
}

// The inverse, for the code of a finite value.
template <int kMantissa, int kMinExponent>
FP8COMM_INLINE float widen_magnitude(uint32_t code) {
  if (code < (1u << kMantissa)) {
    return static_cast<float>(code) * power_of_two(kMinExponent - kMantissa);
  }
  return from_bits((code << (23 - kMantissa)) + (static_cast<uint32_t>(kMinExponent + 126) << 23));
}

FP8COMM_INLINE float from_bfloat16(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

FP8COMM_INLINE uint16_t to_bfloat16(float value) {
  if (magnitude_bits(value) > kInfBits) return 0x7FFF;
  const uint32_t bits = to_bits(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

FP8COMM_INLINE float from_float16(uint16_t bits) {
  const uint32_t code = bits & 0x7FFFu;
  const uint32_t size = code < 0x7C00u ? to_bits(widen_magnitude<10, -14>(code))
                                       : (code == 0x7C00u ? kInfBits : kNanBits);
  return from_bits(size | (bits & 0x8000u) << 16);
}

// What is too large becomes Inf.
FP8COMM_INLINE uint16_t to_float16(float value) {
  const uint32_t size = magnitude_bits(value);
  if (size > kInfBits) return 0x7FFF;
  const uint32_t code = size < to_bits(65536.0f) ? round_magnitude<10, -14>(size) : 0x7C00u;
  return static_cast<uint16_t>(code | (to_bits(value) & kSignBit) >> 16);
}

}  // namespace fp8comm
