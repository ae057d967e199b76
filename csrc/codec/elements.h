// One element to its code and back, as fp8comm/kernels/arithmetic.py defines it.
#pragma once

#include "codec/floats.h"

namespace fp8comm {

constexpr uint8_t kFp8Nan = 0x7F;

FP8COMM_INLINE constexpr bool is_fp8(Element element) {
  return element == Element::kE4M3 || element == Element::kE5M2;
}

// An element type's values: steps of 2^(max(exponent, min_exponent) - mantissa), up to `max`.
struct Grid {
  float max;
  int max_exponent;
  int min_exponent;
  int mantissa;
};

FP8COMM_INLINE constexpr Grid grid_of(Element element) {
  return element == Element::kE4M3   ? Grid{448.0f, 8, -6, 3}
         : element == Element::kE5M2 ? Grid{57344.0f, 15, -14, 2}
         : element == Element::kE2M1 ? Grid{6.0f, 2, 0, 1}
                                     : Grid{127.0f, 6, 7, 7};
}

// Clamps to ±MAX, then rounds to nearest even. NaN gives FP8's NaN, and any code in other types.
template <Element kElement>
FP8COMM_INLINE uint8_t encode(float scaled) {
  constexpr Grid kGrid = grid_of(kElement);
  const uint32_t size = magnitude_bits(scaled);
  if (is_fp8(kElement) && size > kInfBits) return kFp8Nan;
  const uint32_t limit = to_bits(kGrid.max);
  const uint32_t code =
      round_magnitude<kGrid.mantissa, kGrid.min_exponent>(size < limit ? size : limit);
  const uint32_t negative = to_bits(scaled) >> 31;
  if (kElement == Element::kInt8) return static_cast<uint8_t>(negative ? 0u - code : code);
  return static_cast<uint8_t>(code | negative << (kElement == Element::kE2M1 ? 3 : 7));
}

// Takes any byte; for e2m1, any nibble.
template <Element kElement>
FP8COMM_INLINE float decode(uint8_t code) {
  constexpr Grid kGrid = grid_of(kElement);
  if (kElement == Element::kInt8) return static_cast<float>(static_cast<int8_t>(code));
  if (kElement == Element::kE5M2) return from_float16(static_cast<uint16_t>(code << 8));
  constexpr uint32_t kSign = kElement == Element::kE2M1 ? 0x08 : 0x80;
  const uint32_t size = code & (kSign - 1);
  if (size == kFp8Nan) return from_bits(kNanBits);
  const float value = widen_magnitude<kGrid.mantissa, kGrid.min_exponent>(size);
  return code & kSign ? -value : value;
}

}  // namespace fp8comm
