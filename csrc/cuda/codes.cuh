// A chunk's values to codes and back: what codec/elements.h computes, in fewer instructions.
#pragma once

#include <cuda_fp8.h>

#include "codec/elements.h"
#include "cuda/values.cuh"

// Before sm_89, CUDA emulates the conversions in float64.
#ifndef FP8COMM_HARDWARE_FP8
#if __CUDA_ARCH__ >= 890
#define FP8COMM_HARDWARE_FP8 true
#else
#define FP8COMM_HARDWARE_FP8 false
#endif
#endif

namespace fp8comm::cuda {

template <Element kElement>
using Codes = uint32_t[kElement == Element::kE2M1 ? kChunk / 8 : kChunk / 4];

// Adding this rounds to an integer, ties to even, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <Element kElement>
FP8COMM_DEVICE uint32_t encode_fp8_pair(float low, float high) {
  if (FP8COMM_HARDWARE_FP8) {
    constexpr auto kKind = kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2;
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kKind);
  }
  return encode<kElement>(low) | encode<kElement>(high) << 8;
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
    uint32_t sizes = 0, signs = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      sizes = sizes * 16 + round_e2m1(scaled[i]);
      signs = __funnelshift_l(to_bits(scaled[i]), signs, 4);
    }
    return (sizes - to_bits(kRounder) * 0x11111111u) | (signs & 0x88888888u);
  } else if constexpr (kElement == Element::kInt8) {
    // No clamp: the scale comes from the block itself, so nothing reaches 127.5.
    const auto pair = [&](int i) {
      return __byte_perm(to_bits(scaled[i] + kRounder), to_bits(scaled[i + 1] + kRounder), 0x40);
    };
    return __byte_perm(pair(0), pair(2), 0x5410);
  } else {
    return encode_fp8_pair<kElement>(scaled[0], scaled[1]) |
           encode_fp8_pair<kElement>(scaled[2], scaled[3]) << 16;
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

// Moving a code's bits into a float16 gives its value divided by this power of two.
template <Element kElement>
FP8COMM_DEVICE float widening_loss() {
  if (kElement == Element::kE2M1) return 0x1p14f;
  return kElement == Element::kE4M3 && !FP8COMM_HARDWARE_FP8 ? 0x1p8f : 1.0f;
}

// Two adjacent bytes, each as the high byte of a float16.
FP8COMM_DEVICE uint32_t spread_pair(uint32_t word, int pair) {
  return __byte_perm(word, 0, pair == 0 ? 0x1404 : 0x3424);
}

FP8COMM_DEVICE float2 widen_e4m3_pair(uint32_t word, int pair) {
  if (FP8COMM_HARDWARE_FP8) {
    const auto codes = static_cast<__nv_fp8x2_storage_t>(word >> 16 * pair);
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
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t nibbles = odd ? word : word << 4;
      const uint32_t bytes = (nibbles & 0x80808080u) | (nibbles >> 3 & 0x0E0E0E0Eu);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const float2 two = from_float16_pair(spread_pair(bytes, pair));
        values[4 * pair + odd] = two.x, values[4 * pair + odd + 2] = two.y;
      }
    }
  } else if constexpr (kElement == Element::kInt8) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t biased = __byte_perm(word ^ 0x80808080u, to_bits(kRounder), 0x7650 + i);
      values[i] = from_bits(biased) - (kRounder + 128.0f);
    }
  } else {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float2 two = kElement == Element::kE4M3 ? widen_e4m3_pair(word, pair)
                                                    : from_float16_pair(spread_pair(word, pair));
      values[2 * pair] = two.x, values[2 * pair + 1] = two.y;
    }
  }
}

// Takes any codes and any `dec`.
template <Element kElement>
FP8COMM_DEVICE void decode_chunk(const Codes<kElement>& codes, float dec, float limit,
                                 Values& values) {
  constexpr int kWords = sizeof codes / sizeof codes[0];
#pragma unroll
  for (int i = 0; i < kWords; ++i) widen_word<kElement>(codes[i], &values[i * kChunk / kWords]);

  const float loss = widening_loss<kElement>(), factor = dec * loss;
  const float largest = (kElement == Element::kInt8 ? 128.0f : grid_of(kElement).max) / loss;
  // An ordinary scale cannot reach the limit, except with e5m2's code for Inf.
  if (kElement != Element::kE5M2 && fabsf(factor) * largest <= limit) {
    change_each(values, [&](float value) { return value * factor; });
  } else {
    change_each(values, [&](float value) {
      return min_or_nan(max_or_nan(value * loss * dec, -limit), limit);
    });
  }
}

// For NVFP4's block scales.
struct DeviceE4M3 {
  static FP8COMM_DEVICE uint32_t code(float value) {
    return encode_fp8_pair<Element::kE4M3>(value, 0.0f);
  }
  static FP8COMM_DEVICE float value(uint32_t code) {
    return widen_e4m3_pair(code, 0).x * widening_loss<Element::kE4M3>();
  }
};

}  // namespace fp8comm::cuda
