// One block of a rotated format, in one lane's registers.
#pragma once

#include "codec/rotated.h"
#include "cuda/codes.cuh"

namespace fp8comm::cuda {

static_assert(kRotatedBlock == kSteps * kChunk);

using Block = Values[kSteps];
using ByteCodes = uint32_t[kRotatedBlock / 4];  // One code in each byte.

FP8COMM_DEVICE float& at(Block& block, int index) { return block[index / kChunk][index % kChunk]; }

FP8COMM_DEVICE float with_sign(int index, float value) {
  return kRotatedSignBits >> index & 1 ? -value : value;
}

FP8COMM_DEVICE void transform(Block& block) {
#pragma unroll
  for (int stride = 1; stride < kRotatedBlock; stride *= 2) {
#pragma unroll
    for (int i = 0; i < kRotatedBlock; ++i) {
      if (i & stride) continue;
      const float low = at(block, i), high = at(block, i + stride);
      at(block, i) = low + high, at(block, i + stride) = low - high;
    }
  }
}

FP8COMM_DEVICE void multiply(Block& block, float factor) {
#pragma unroll
  for (Values& values : block) change_each(values, [&](float value) { return value * factor; });
}

// A block after its transform.
class Rotated {
 public:
  FP8COMM_DEVICE explicit Rotated(Staged source) {
    // A 16-bit value's 64th is exact. So the division can wait, unless a sum overflows without it.
    bool divides = source.dtype == DType::kFloat32;
    read(source);
#pragma unroll 1
    for (;; divides = true) {
      if (divides) multiply(block_, 1.0f / kRotatedBlock);
      unit_ = divides ? 1.0f : 1.0f / kRotatedBlock;
      amax_ = rotate() * unit_;
      if (is_finite(amax_)) break;
      read(source);
#pragma unroll
      for (Values& values : block_) had_nonfinite |= make_finite(values).nonfinite != 0;
    }
  }

  // Returns the scale that is stored.
  FP8COMM_DEVICE uint16_t encode(int bits, ByteCodes& codes) {
    if (rotated_boost(amax_) != 1.0f) multiply(block_, kBoost);
    const float enc = rotated_enc(bits, amax_), factor = enc * unit_;
    const int dropped = dropped_bits(bits), half = 1 << (bits - 1);
    uint32_t squares = 0, products = 0, total = 0;
#pragma unroll
    for (int first = 0; first < kRotatedBlock; first += 4) {
      uint32_t four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int fine = __float2int_rd(at(block_, first + i) * factor);
        const int code = (fine >> dropped) + half;
        four[i] = bits == 2 ? max(min(code, 3), 0) : code;  // Only this width clips.
        squares += fine * fine, products += fine * four[i], total += fine;
      }
      codes[first / 4] = low_bytes(four);
    }
    const int with_middles = (2 * products + total * (1 - 2 * half)) << (dropped - 1);
    const float scale = rotated_scale<float>(squares, with_middles, amax_, enc);
    return bit_cast<uint32_t>(__floats2bfloat162_rn(scale, 0.0f));
  }

  bool had_nonfinite = false;

 private:
  FP8COMM_DEVICE void read(Staged source) {
#pragma unroll
    for (int quarter = 0; quarter < kSteps; ++quarter) {
      read_values(source, Quarter{quarter}, block_[quarter]);
    }
  }

  // Returns the largest magnitude, which is not finite if a value was not.
  FP8COMM_DEVICE float rotate() {
#pragma unroll
    for (int i = 0; i < kRotatedBlock; ++i) at(block_, i) = with_sign(i, at(block_, i));
    transform(block_);
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < kRotatedBlock; ++i) amax = max_or_nan(amax, fabsf(at(block_, i)));
    return amax;
  }

  Block block_;
  float unit_;  // What it has yet to be multiplied by.
  float amax_;
};

// A block between its inverse transform, which is exact, and its scaling.
class Unrotated {
 public:
  FP8COMM_DEVICE void open(int bits, const ByteCodes& codes, uint16_t stored) {
    // In the second byte of this float, a code counts in ones.
    constexpr float kBase = 0x1p15f;
    const float offset = 1 - (1 << bits) - 2 * kBase;
#pragma unroll
    for (int i = 0; i < kRotatedBlock; ++i) {
      const uint32_t raised = __byte_perm(codes[i / 4], to_bits(kBase), 0x7604 + 16 * (i % 4));
      at(sums_, i) = fmaf(from_bits(raised), 2.0f, offset);
    }
    transform(sums_);
    dec_ = rotated_dec(bits, stored);
  }

  FP8COMM_DEVICE void decode(int quarter, float limit, Values& values) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = fmaf(with_sign(quarter * kChunk + i, sums_[quarter][i]), dec_, 0.0f);  // No -0.
    }
    if (fabsf(dec_) * (256 * kRotatedBlock) <= limit) return;
    change_each(values, [&](float value) { return clamp_or_nan(value, limit); });
  }

 private:
  Block sums_;
  float dec_;
};

}  // namespace fp8comm::cuda
