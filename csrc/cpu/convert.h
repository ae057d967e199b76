// Vectors of floats to and from the plain tensor's types and the element types.
#pragma once

#include "cpu/vectors.h"

namespace fp8comm::cpu {
namespace {

FP8COMM_INLINE Ints magnitudes(Floats values) { return Ints(values) & INT32_MAX; }

FP8COMM_INLINE Floats clamp(Floats values, Floats limit) { return max(-limit, min(limit, values)); }

// As the scalar round_magnitude.
template <int kMantissa, int kMinExponent>
FP8COMM_INLINE Ints round_magnitudes(Ints sizes) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr int32_t kSmallestNormal = (kMinExponent + 127) << 23;
  const Ints exponent = max(sizes & int32_t{kInfBits}, splat(kSmallestNormal));
  const Ints anchor = exponent + (kDropped << 23);
  const Ints steps = Ints(Floats(sizes) + Floats(anchor)) - anchor;
  return steps + ((exponent - kSmallestNormal) >> kDropped);
}

// From float16 magnitudes, one to a lane.
FP8COMM_INLINE Ints widen_float16_magnitudes(Ints sizes) {
  const Ints normal = (sizes << 13) + ((127 - 15) << 23);
  const Ints subnormal = Ints(__builtin_convertvector(sizes, Floats) * 0x1p-24f);
  return sizes < 0x0400 ? subnormal : sizes < 0x7C00 ? normal : normal | int32_t{kInfBits};
}

template <DType kDType>
FP8COMM_INLINE Floats load_values(const uint8_t* from) {
  if constexpr (kDType == DType::kFloat32) return load<Floats>(from);
  if constexpr (kDType == DType::kFloat16) return load_float16(from);
  return Floats(Words(load_unsigned_shorts(from)) << 16);
}

template <DType kDType>
FP8COMM_INLINE float load_value(const uint8_t* from) {
  if constexpr (kDType == DType::kFloat32) return load<float>(from);
  if constexpr (kDType == DType::kFloat16) return from_float16(load<uint16_t>(from));
  return from_bfloat16(load<uint16_t>(from));
}

FP8COMM_INLINE Words round_to_bfloat16(Floats values) {
  return Words(values) + 0x7FFF + ((Words(values) >> 16) & 1);
}

// For bfloat16, a NaN's low half must be zero, or rounding could carry out of it.
template <DType kDType>
FP8COMM_INLINE void store_values(uint8_t* to, Pair values) {
  if constexpr (kDType == DType::kFloat32) {
    store(to, values.first);
    store(to + kVectorBytes, values.second);
  } else if constexpr (kDType == DType::kFloat16) {
    store(to, narrow_to_float16(values));
  } else {
    store(to, high_halves(round_to_bfloat16(values.first), round_to_bfloat16(values.second)));
  }
}

template <Element kElement>
constexpr int code_bytes(int count) {
  return kElement == Element::kE2M1 ? count / 2 : count;
}

// The code of a scaled value; without its sign for the float types.
template <Element kElement>
FP8COMM_INLINE Ints round_to_code(Floats scaled) {
  constexpr Grid kGrid = grid_of(kElement);
  if constexpr (kElement == Element::kInt8) {
    const Floats anchor = splat(0x1.8p23f);
    return Ints(Words(clamp(scaled, splat(kGrid.max)) + anchor) - Words(anchor));
  } else {
    const Ints sizes = min(magnitudes(scaled), Ints(splat(kGrid.max)));
    return round_magnitudes<kGrid.mantissa, kGrid.min_exponent>(sizes);
  }
}

template <Element kElement>
FP8COMM_INLINE void store_codes(uint8_t* to, Floats a, Floats b, Floats c, Floats d) {
  const Bytes codes = saturate_to_bytes(round_to_code<kElement>(a), round_to_code<kElement>(b),
                                        round_to_code<kElement>(c), round_to_code<kElement>(d));
  const Bytes signs = saturate_to_bytes(Ints(a), Ints(b), Ints(c), Ints(d)) & 0x80;
  if constexpr (kElement == Element::kInt8) {
    store(to, codes);
  } else if constexpr (kElement == Element::kE2M1) {
    const Shorts nibbles = Shorts(codes) | Shorts(signs) >> 4;
    store_low_bytes(to, nibbles | nibbles >> 4);
  } else {
    store(to, codes | signs);
  }
}

template <Element kElement>
FP8COMM_INLINE Pair load_codes(const uint8_t* from) {
  if constexpr (kElement == Element::kInt8) {
    return {__builtin_convertvector(load_signed_bytes(from), Floats),
            __builtin_convertvector(load_signed_bytes(from + kLanes), Floats)};
  } else if constexpr (kElement == Element::kE2M1) {
    return {load_e2m1(from), load_e2m1(from + kLanes / 2)};
  } else if constexpr (kElement == Element::kE5M2) {
    return widen_float16(load_signed_bytes_as_shorts(from) << 8);
  } else {
    // This is a float16 of 1/256 the value, but for a copy of the sign in the exponent's top bit.
    // Adding one to the code flips that bit only for NaN, which is just when it should end up set.
    const Shorts shifted = load_signed_bytes_as_shorts(from) << 7;
    const Pair small = widen_float16(shifted ^ ((shifted + 0x80) & 0x4000));
    return {small.first * 256.0f, small.second * 256.0f};
  }
}

}  // namespace
}  // namespace fp8comm::cpu
