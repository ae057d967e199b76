// The constants and the scales of the rotated formats, as fp8comm/kernels/rotated.py defines them.
#pragma once

#include "codec/floats.h"

namespace fp8comm {

constexpr int kRotatedBlock = 64;
constexpr uint64_t kRotatedSignBits = 0x660FC3AA3396A5FF;  // Bit i set negates element i.
constexpr int kFineBits = 12;
constexpr float kBoost = 0x1p64f;
constexpr uint16_t kRotatedNanScale = 0x7FC0;

// Of one code of a quantized element type.
FP8COMM_INLINE constexpr int code_bits(Element element) {
  return element == Element::kInt2                                ? 2
         : element == Element::kInt4 || element == Element::kE2M1 ? 4
         : element == Element::kInt6                              ? 6
                                                                  : 8;
}

// How many of a fine value's bits its step drops.
FP8COMM_INLINE constexpr int dropped_bits(int bits) {
  return bits == 2 ? 10 : kFineBits + 1 - bits;
}

// These three take floats or vectors of them. `amax` is that of a block after its rotation, and the
// block is multiplied by its boost before it is encoded.
template <typename Float>
FP8COMM_INLINE Float rotated_boost(Float amax) {
  return amax < 1 / kBoost ? kBoost - Float{} : 1.0f - Float{};
}

template <typename Float>
FP8COMM_INLINE Float rotated_enc(int bits, Float amax) {
  const Float enc = (bits == 2 ? 2688.0f : 4080.0f) / (amax * rotated_boost(amax));
  return enc > kFloatMax ? kFloatMax - Float{} : enc;
}

// What is stored, before it is rounded to bfloat16. The sums are over the block's fine values: of
// their squares, and of their products with the middles of their steps.
template <typename Float>
FP8COMM_INLINE Float rotated_scale(Float squares, Float products, Float amax, Float enc) {
  constexpr float kLargest = largest_finite(DType::kBFloat16);
  const Float ratio = squares / (products < 1.0f ? 1.0f - Float{} : products);
  const Float boosted = ratio * power_of_two(kFineBits) / enc;
  const Float scale = amax < 1 / kBoost ? boosted * (1 / kBoost) : boosted;
  return scale > kLargest ? kLargest - Float{} : scale;
}

// Exact, and so is its product with a transformed block's integers, unless that overflows.
FP8COMM_INLINE float rotated_dec(int bits, uint16_t stored) {
  return from_bfloat16(stored) * power_of_two(dropped_bits(bits) - kFineBits - 1);
}

}  // namespace fp8comm
