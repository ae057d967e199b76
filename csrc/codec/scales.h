// The scale rules of fp8comm/kernels/arithmetic.py. Each `amax` is a largest finite magnitude.
#pragma once

#include "codec/cubic.h"
#include "codec/elements.h"

namespace fp8comm {

struct Scale {
  uint32_t stored;  // In its low `scale_bytes`.
  float enc;
  float dec;
};

FP8COMM_INLINE constexpr int scale_bytes(Rule rule) {
  return rule == Rule::kFloat ? 4 : rule == Rule::kBf16 || rule == Rule::kHadamard ? 2 : 1;
}

// What is stored for a block with a NaN or Inf that its element type cannot express.
FP8COMM_INLINE constexpr uint32_t nan_scale(Rule rule) {
  if (rule == Rule::kBf16) return kNanBits >> 16;
  return rule == Rule::kFloat ? kNanBits : rule == Rule::kMx ? 0xFF : kFp8Nan;
}

FP8COMM_INLINE float fill_range(float limit, float amax) {
  return amax == 0.0f ? 1.0f : at_most(limit / amax, kFloatMax);
}

FP8COMM_INLINE Scale float_scale(Element element, float amax, bool pow2) {
  float enc = fill_range(grid_of(element).max, amax);
  if (pow2) enc = from_bits(to_bits(enc) & ~kMantissaBits);
  const float dec = 1.0f / enc;
  return {to_bits(dec), enc, dec};
}

FP8COMM_INLINE Scale static_scale(float dec) { return {to_bits(dec), 1.0f / dec, dec}; }

FP8COMM_INLINE float bf16_dec(uint32_t stored) {
  return from_bits(stored << 16) * (1.0f / kTopLevel);
}

// Between these limits, both factors are normal.
FP8COMM_INLINE Scale bf16_scale(float amax) {
  const float within =
      amax < 0x1p-120f ? 0x1p-120f : at_most(amax, largest_finite(DType::kBFloat16));
  const uint32_t rounded_up = (to_bits(within) + 0xFFFF) >> 16;
  const uint32_t stored = amax == 0.0f ? 0 : rounded_up;
  return {stored, 1.0f / bf16_dec(rounded_up), bf16_dec(stored)};
}

// 2^(stored - 127), of which only the smallest is subnormal.
FP8COMM_INLINE float mx_dec(uint32_t stored) {
  return from_bits(stored == 0xFF ? kNanBits : stored == 0 ? 0x00400000u : stored << 23);
}

FP8COMM_INLINE Scale mx_scale(Element element, float amax, bool floor_scale) {
  const Grid grid = grid_of(element);
  uint32_t stored;
  if (floor_scale) {
    const int biased = static_cast<int>(to_bits(amax) >> 23) - grid.max_exponent;
    stored = biased < 0 ? 0 : biased;
  } else {
    // Any mantissa bit carries into the exponent; 2^-127 itself is the subnormal 0x400000.
    const uint32_t bits = to_bits(amax * (1.0f / grid.max));
    stored = bits <= 0x00400000u ? 0 : (bits + kMantissaBits) >> 23;
  }
  // MAX is at least 6, so `stored` is at most 253 and `enc` is normal.
  return {stored, from_bits((254 - stored) << 23), mx_dec(stored)};
}

// What NVFP4 derives once from the tensor's amax.
struct NvTensorScale {
  float to_block;    // From a block's amax to its scale.
  float from_block;  // From a block's scale to its `dec`.
};

FP8COMM_INLINE NvTensorScale nv_tensor_scale(float tensor_amax) {
  const float scale = fill_range(448.0f * 6.0f, tensor_amax);
  return {scale * (1.0f / 6.0f), 1.0f / scale};
}

// How block scales are converted. A backend may bring faster code for the same results.
struct PortableE4M3 {
  static FP8COMM_INLINE uint32_t code(float value) { return encode<Element::kE4M3>(value); }
  static FP8COMM_INLINE float value(uint32_t code) {
    return decode<Element::kE4M3>(static_cast<uint8_t>(code));
  }
};

template <typename E4M3 = PortableE4M3>
FP8COMM_INLINE float nv_dec(uint32_t stored, NvTensorScale tensor) {
  return E4M3::value(stored) * tensor.from_block;
}

// Stochastic rounding needs `round_up`: a scale that rounded down would clip its block's amax.
template <typename E4M3 = PortableE4M3>
FP8COMM_INLINE Scale nv_scale(float amax, NvTensorScale tensor, bool round_up) {
  const float wanted = at_most(amax * tensor.to_block, 448.0f);
  uint32_t stored = E4M3::code(wanted);
  if (round_up && E4M3::value(stored) < wanted) ++stored;
  const float dec = nv_dec<E4M3>(stored, tensor);
  return {stored, at_most(1.0f / dec, kFloatMax), dec};
}

}  // namespace fp8comm
