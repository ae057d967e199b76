// Rounds a chunk to nearest or stochastically: what fp8comm/kernels/stochastic.py computes, in
// fewer instructions.
#pragma once

#include "codec/stochastic.h"
#include "cuda/codes.cuh"

namespace fp8comm::cuda {

// What decides a chunk's random bits.
struct Seed {
  uint64_t key;
  uint64_t index;  // Of its first element.
};

// For each of a chunk's elements, `uniform(key, index)` times 2^32.
FP8COMM_DEVICE void roll_dice(Seed seed, Values& dice) {
  const auto [key, index] = seed;
  const uint32_t low = static_cast<uint32_t>(index) + static_cast<uint32_t>(key);
  const uint32_t high = static_cast<uint32_t>(index >> 32) + static_cast<uint32_t>(key >> 32);
  // `xorshift` is linear and undoes itself, so between the two mixes it is left only on `high`.
  uint32_t bits[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) bits[i] = scramble(xorshift(low + i)) ^ xorshift(high);

  const uint32_t last_before_carry = ~static_cast<uint32_t>(index);
  if (last_before_carry < kChunk - 1) {
#pragma unroll
    for (uint32_t i = 1; i < kChunk; ++i) {
      if (i > last_before_carry) bits[i] ^= xorshift(high) ^ xorshift(high + 1);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    dice[i] = static_cast<float>(xorshift(scramble(bits[i])) & ~0xFFu);
}

// Clamps to ±MAX, then moves to one of the two codes around, the nearer one more often. Counted in
// steps, that is the ceiling of size minus dice, and two additions that round up give it exactly.
template <Element kElement>
FP8COMM_DEVICE void snap_chunk(Seed seed, Values& scaled) {
  constexpr Grid kGrid = grid_of(kElement);
  constexpr float kStep = 1.0f / (1 << kGrid.mantissa);  // As a share of a size's power of two.
  constexpr float kAnchor = 0x1.8p23f * kStep;           // Its last place is one step.
  Values dice;
  roll_dice(seed, dice);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float size = min_or_nan(fabsf(scaled[i]), kGrid.max);
    const float power =
        fmaxf(from_bits(to_bits(size) & kInfBits), power_of_two(kGrid.min_exponent));
    const float lowered = __fmaf_ru(dice[i] * (-0x1p-32f * kStep), power, size);
    const float snapped = fmaf(-kAnchor, power, __fmaf_ru(kAnchor, power, lowered));
    scaled[i] = copysignf(snapped, scaled[i]);
  }
}

FP8COMM_DEVICE void encode_random_cubes(Seed seed, const Values& scaled,
                                        Codes<Element::kCubic>& codes) {
  Values dice;
  roll_dice(seed, dice);
#pragma unroll
  for (int first = 0; first < kChunk; first += 4) {
    codes[first / 4] = signed_codes(&scaled[first], [&](int i) {
      return random_cube(fabsf(scaled[first + i]), dice[first + i]);
    });
  }
}

// Scales `values` in place and encodes them. Only stochastic rounding calls `find_seed`.
template <Element kElement, typename FindSeed>
FP8COMM_DEVICE void quantize_chunk(Values& values, float enc, bool stochastic,
                                   Codes<kElement>& codes, FindSeed find_seed) {
  change_each(values, [&](float value) { return value * enc; });
  if constexpr (kElement == Element::kCubic) {
    if (stochastic) return encode_random_cubes(find_seed(), values, codes);
  } else {
    if (stochastic) snap_chunk<kElement>(find_seed(), values);
  }
  encode_chunk<kElement>(values, codes);
}

}  // namespace fp8comm::cuda
