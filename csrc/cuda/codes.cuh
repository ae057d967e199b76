// A chunk's values to codes and back: what codec/elements.h computes, in fewer instructions.
#pragma once

#include <cuda_fp8.h>

#include "codec/elements.h"
#include "cuda/cubes.cuh"
#include "cuda/values.cuh"

// Before sm_89, CUDA emulates the conversions in float64.
#ifndef FP8COMM_HARDWARE_FP8
#if __CUDA_ARCH__ >= 890
#define FP8COMM_HARDWARE_FP8 true
#else
#define FP8COMM_HARDWARE_FP8 false
#endif
#endif

// Only Blackwell's family targets, such as sm_100f, convert FP4.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#define FP8COMM_HARDWARE_FP4 true
#endif
#ifdef FP8COMM_HARDWARE_FP4
#include <cuda_fp4.h>
#endif

namespace fp8comm::cuda {

template <Element kElement>
using Codes = uint32_t[kElement == Element::kE2M1 ? kChunk / 8 : kChunk / 4];

// Adding this rounds to an integer, ties to even, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

// The low bytes of four words, as one.
FP8COMM_DEVICE uint32_t low_bytes(const uint32_t (&words)[4]) {
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40),
                     0x5410);
}

// In its low byte, the code of a magnitude of at most MAX, or of NaN. It has no branch.
template <Element kElement>
FP8COMM_DEVICE uint32_t round_fp8(uint32_t magnitude) {
  constexpr Grid kGrid = grid_of(kElement);
  constexpr int kDropped = 23 - kGrid.mantissa;
  constexpr uint32_t kSmallestNormal = (kGrid.min_exponent + 127) << 23;
  constexpr uint32_t kBias = (kSmallestNormal >> kDropped) - (1 << kGrid.mantissa);
  // NaN becomes the value that its code would have as a number.
  const uint32_t size = min(magnitude, (kFp8Nan + kBias) << kDropped);
  const uint32_t exponent = max(size, kSmallestNormal) & kInfBits;
  // Adding a power of two whose last place is the type's step makes the adder do the rounding.
  const uint32_t steps = to_bits(fmaf(from_bits(exponent), 1 << kDropped, from_bits(size)));
  return steps + ((exponent - kSmallestNormal) >> kDropped);
}

template <Element kElement>
FP8COMM_DEVICE uint32_t encode_fp8_pair(float low, float high) {
  constexpr auto kKind = kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kKind);
}

template <Element kElement>
FP8COMM_DEVICE uint32_t encode_fp8_word(const float* scaled) {
  if (FP8COMM_HARDWARE_FP8) {
    return encode_fp8_pair<kElement>(scaled[0], scaled[1]) |
           encode_fp8_pair<kElement>(scaled[2], scaled[3]) << 16;
  }
  uint32_t sizes[4], signs = 0;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    const float clamped = clamp_or_nan(scaled[i], grid_of(kElement).max);
    sizes[i] = round_fp8<kElement>(magnitude_bits(clamped));
    signs = __funnelshift_l(to_bits(clamped), signs, 8);
  }
  return low_bytes(sizes) | (signs & 0x80808080u);
}

// kRounder's bits plus the code's magnitude. The code rises by 4 from 0 to 2, by 2 from there to 4
// and by 1 from there to 6. At most one of the three ramps is partly climbed, and every product is
// exact, so this rounds once. It runs on the multipliers, which have twice the integer units' rate.
FP8COMM_DEVICE uint32_t round_e2m1(float scaled) {
  const float size = fabsf(scaled);
  float code = fmaf(__saturatef(size * 0.5f), 4.0f, kRounder);
  code = fmaf(__saturatef(fmaf(size, 0.5f, -1.0f)), 2.0f, code);
  return to_bits(code + __saturatef(fmaf(size, 0.5f, -2.0f)));
}

// One word of codes.
template <Element kElement>
FP8COMM_DEVICE uint32_t encode_word(const float* scaled) {
  if constexpr (kElement == Element::kE2M1) {
#ifdef FP8COMM_HARDWARE_FP4
    if (FP8COMM_HARDWARE_FP4) {
      const auto pair = [&](int i) -> uint32_t {
        return __nv_cvt_float2_to_fp4x2({scaled[i], scaled[i + 1]}, __NV_E2M1, cudaRoundNearest);
      };
      return low_bytes({pair(0), pair(2), pair(4), pair(6)});
    }
#endif
    uint32_t sizes = 0, signs = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      sizes = sizes * 16 + round_e2m1(scaled[i]);
      signs = __funnelshift_l(to_bits(scaled[i]), signs, 4);
    }
    return (sizes - to_bits(kRounder) * 0x11111111u) | (signs & 0x88888888u);
  } else if constexpr (kElement == Element::kInt8) {
    // No clamp: the scale comes from the block itself, so nothing reaches 127.5.
    const auto code = [&](int i) { return to_bits(scaled[i] + kRounder); };
    return low_bytes({code(0), code(1), code(2), code(3)});
  } else if constexpr (kElement == Element::kCubic) {
    // Nor here: the largest float is 0.4% above the largest scale, and the next midpoint 1.2%.
    return signed_codes(scaled, [&](int i) { return nearest_cube(fabsf(scaled[i])); });
  } else {
    return encode_fp8_word<kElement>(scaled);
  }
}

template <Element kElement>
FP8COMM_DEVICE void encode_chunk(const Values& scaled, Codes<kElement>& codes) {
  constexpr int kWords = sizeof codes / sizeof codes[0];
#pragma unroll
  for (int i = 0; i < kWords; ++i) codes[i] = encode_word<kElement>(&scaled[i * kChunk / kWords]);
}

FP8COMM_DEVICE void mark_fp8_nans(uint32_t elements, uint32_t (&codes)[kChunk / 4]) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int shift = 8 * (i % 4);
    if (elements >> i & 1) codes[i / 4] = (codes[i / 4] & ~(0xFFu << shift)) | kFp8Nan << shift;
  }
}

// The cheapest way to widen a code, such as moving its bits into a float16, gives its value divided
// by this power of two.
template <Element kElement>
FP8COMM_DEVICE float widening_loss() {
#ifdef FP8COMM_HARDWARE_FP4
  if (kElement == Element::kE2M1 && FP8COMM_HARDWARE_FP4) return 1.0f;
#endif
  if (kElement == Element::kE2M1) return 0x1p14f;
  if (kElement == Element::kCubic) return cube(kRootStep);
  return kElement == Element::kE4M3 && !FP8COMM_HARDWARE_FP8 ? 0x1p8f : 1.0f;
}

// Two adjacent bytes, each as the high byte of a float16.
FP8COMM_DEVICE uint32_t spread_pair(uint32_t word, int pair) {
  return __byte_perm(word, 0, pair == 0 ? 0x1404 : 0x3424);
}

FP8COMM_DEVICE float2 widen_e4m3_pair(uint32_t word, int pair) {
  if (FP8COMM_HARDWARE_FP8) {
    const __nv_fp8x2_storage_t codes = half_of(word, pair);
    return from_float16_pair(bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3)));
  }
  const uint32_t codes = spread_pair(word, pair), sizes = codes & 0x7F007F00u;
  const uint32_t nans = (sizes + 0x01000100u) & 0x80008000u;  // Completes a float16's exponent.
  return from_float16_pair((sizes | nans) >> 1 | (codes & 0x80008000u));
}

// The values of one word of codes, divided by `widening_loss`.
template <Element kElement>
FP8COMM_DEVICE void widen_word(uint32_t word, float* values) {
  if constexpr (kElement == Element::kE2M1) {
#ifdef FP8COMM_HARDWARE_FP4
    if (FP8COMM_HARDWARE_FP4) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto codes = static_cast<__nv_fp4x2_storage_t>(word >> 8 * pair);
        const float2 two =
            from_float16_pair(bit_cast<uint32_t>(__nv_cvt_fp4x2_to_halfraw2(codes, __NV_E2M1)));
        values[2 * pair] = two.x, values[2 * pair + 1] = two.y;
      }
      return;
    }
#endif
    // With a code in bits 9 to 12 of a float16, adding 0x7000 carries its sign up to bit 15.
    const uint32_t even = word & 0x0F0F0F0Fu, odd = word & 0xF0F0F0F0u;
    constexpr uint32_t kCarry = 0x70007000u;
    const uint32_t moved[] = {multiply_add(even, 1 << 9, kCarry), multiply_add(odd, 1 << 5, kCarry),
                              multiply_add(even, 1 << 1, kCarry), (odd >> 3) + kCarry};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = from_float16_pair(moved[i] & 0x8E008E00u);
      values[i] = two.x, values[i + 4] = two.y;
    }
  } else if constexpr (kElement == Element::kInt8) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t biased = __byte_perm(word ^ 0x80808080u, to_bits(kRounder), 0x7650 + i);
      values[i] = from_bits(biased) - (kRounder + 128.0f);
    }
  } else if constexpr (kElement == Element::kCubic) {
    // A conversion is one instruction where int8's way takes two, but an SM does only 16 in a
    // cycle. That is 3.7e12 in a second on an H100, whose memory delivers 3.35e12 bytes.
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = cube(byte_as_float(word, i));
  } else {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float2 two = kElement == Element::kE4M3 ? widen_e4m3_pair(word, pair)
                                                    : from_float16_pair(spread_pair(word, pair));
      values[2 * pair] = two.x, values[2 * pair + 1] = two.y;
    }
  }
}

template <Element kElement>
FP8COMM_DEVICE void widen_chunk(const Codes<kElement>& codes, Values& values) {
  constexpr int kWords = sizeof codes / sizeof codes[0];
#pragma unroll
  for (int i = 0; i < kWords; ++i) widen_word<kElement>(codes[i], &values[i * kChunk / kWords]);
}

// Whether `dec` times the loss is exact, and no widened code times that reaches the limit. e5m2 has
// a code for Inf.
template <Element kElement>
FP8COMM_DEVICE bool is_ordinary(float dec, float limit) {
  const float loss = widening_loss<kElement>(), factor = dec * loss;
  const float top = kElement == Element::kCubic ? kTopLevel : grid_of(kElement).max;
  const bool is_exact = loss >= 1.0f || factor * (1.0f / loss) == dec;
  const bool is_small = fabsf(factor) <= limit / fmaxf(2.0f * top / loss, 1.0f);
  return kElement != Element::kE5M2 && (is_exact & is_small);  // One predicate, and no branch.
}

// Takes any codes and any `dec`.
template <Element kElement>
FP8COMM_DEVICE void decode_chunk(const Codes<kElement>& codes, float dec, float limit,
                                 Values& values) {
  widen_chunk<kElement>(codes, values);
  const float loss = widening_loss<kElement>(), factor = dec * loss;
  if (is_ordinary<kElement>(dec, limit)) {
    change_each(values, [&](float value) { return value * factor; });
  } else {
    change_each(values, [&](float value) { return clamp_or_nan(value * loss * dec, limit); });
  }
}

// `mx_dec`: the byte 0xFF first gives Inf, and Inf * 0 is NaN.
FP8COMM_DEVICE float device_mx_dec(uint32_t stored) {
  const float dec = fmaxf(from_bits(stored << 23), 0x1p-127f);
  return fmaf(dec, 0.0f, dec);
}

// For NVFP4's block scales, which are from 0 to MAX.
struct DeviceE4M3 {
  static FP8COMM_DEVICE uint32_t code(float value) {
    if (FP8COMM_HARDWARE_FP8) return encode_fp8_pair<Element::kE4M3>(value, 0.0f);
    return round_fp8<Element::kE4M3>(magnitude_bits(value)) & 0xFF;
  }
  static FP8COMM_DEVICE float value(uint32_t code) {
    return widen_e4m3_pair(code, 0).x * widening_loss<Element::kE4M3>();
  }
};

}  // namespace fp8comm::cuda
