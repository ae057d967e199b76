// Vectors of floats to and from the plain tensor's types and the element types.
#pragma once

#include "cpu/vectors.h"

namespace fp8comm::cpu {
namespace {

FP8COMM_INLINE Ints magnitudes(Floats values) { return Ints(values) & INT32_MAX; }

FP8COMM_INLINE Floats clamp(Floats values, Floats limit) { return max(-limit, min(limit, values)); }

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
  return load_bfloat16(from);
}

template <DType kDType>
FP8COMM_INLINE float load_value(const uint8_t* from) {
  if constexpr (kDType == DType::kFloat32) return load<float>(from);
  if constexpr (kDType == DType::kFloat16) return from_float16(load<uint16_t>(from));
  return from_bfloat16(load<uint16_t>(from));
}

FP8COMM_INLINE Shorts narrow_to_bfloat16(Pair values) {
  const Shorts kept = high_halves(Words(values.first), Words(values.second));
  const Shorts dropped = low_halves(Words(values.first), Words(values.second));
  // An odd value's last bit lifts a tie above the half.
  return (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
}

// Rounding a NaN to bfloat16 could carry out of its payload, unless that is the plain one.
template <DType kDType>
FP8COMM_INLINE Floats fit_nan(Floats values) {
  if constexpr (kDType != DType::kBFloat16) return values;
  return values == values ? values : Floats(splat(int32_t{kNanBits}));
}

// For bfloat16, a NaN's low half must be zero: see `fit_nan`.
template <DType kDType>
FP8COMM_INLINE void store_values(uint8_t* to, Pair values) {
  if constexpr (kDType == DType::kFloat32) {
    store(to, values.first);
    store(to + kVectorBytes, values.second);
  } else if constexpr (kDType == DType::kFloat16) {
    store(to, narrow_to_float16(values));
  } else {
    store(to, narrow_to_bfloat16(values));
  }
}

template <Element kElement>
constexpr int code_bytes(int count) {
  return kElement == Element::kE2M1 ? count / 2 : count;
}

// The codes of scaled values, in `saturate`'s order. They lack the sign and may exceed MAX's.
//
// As in the scalar round_magnitude, adding an anchor whose last place is the element type's step
// does the rounding. The sum's high half then holds the binade, and its low half counts steps.
template <Element kElement>
FP8COMM_INLINE SignedShorts round_to_codes(Floats a, Floats b) {
  constexpr int kMantissa = grid_of(kElement).mantissa, kDropped = 23 - kMantissa;
  constexpr int kSmallestNormal = grid_of(kElement).min_exponent + 127;
  // The anchor's low half starts the count at minus what the lowest binade will add to the code.
  constexpr uint16_t kFirstStep = -((kSmallestNormal + kDropped) << kMantissa);
  const Floats to_anchor = Floats(splat((127 + kDropped) << 23 | kFirstStep));
  // A float32's exponent starts at bit 7 of its high half, which leaves each code this far left.
  constexpr int kShift = 7 - kMantissa;
  const auto shifted_code = [&](Floats scaled) {
    const Ints binade = max(Ints(scaled) & int32_t{kInfBits}, splat(kSmallestNormal << 23));
    const Floats sum = multiply_add(Floats(binade), to_anchor, Floats(magnitudes(scaled)));
    return add_halves(Ints(sum), 1 << kShift);
  };
  return saturate(shifted_code(a), shifted_code(b)) >> kShift;
}

FP8COMM_INLINE Ints round_to_int8(Floats scaled) {
  const Floats anchor = splat(0x1.8p23f);
  return Ints(clamp(scaled, splat(grid_of(Element::kInt8).max)) + anchor) - Ints(anchor);
}

FP8COMM_INLINE Bytes saturate(Ints a, Ints b, Ints c, Ints d) {
  return saturate(saturate(a, b), saturate(c, d));
}

// None of the values is NaN.
template <Element kElement>
FP8COMM_INLINE void store_codes(uint8_t* to, Floats a, Floats b, Floats c, Floats d) {
  if constexpr (kElement == Element::kInt8) {
    store(to, restore_order(saturate(round_to_int8(a), round_to_int8(b), round_to_int8(c),
                                     round_to_int8(d))));
  } else {
    constexpr uint8_t kMaxCode = kElement == Element::kE4M3   ? 0x7E
                                 : kElement == Element::kE5M2 ? 0x7B
                                                              : 0x07;
    const Bytes unclamped =
        saturate(round_to_codes<kElement>(a, b), round_to_codes<kElement>(c, d));
    const Bytes sizes = min(unclamped, Bytes{} + kMaxCode);
    const Bytes signs = saturate(Ints(a), Ints(b), Ints(c), Ints(d)) & 0x80;
    if constexpr (kElement == Element::kE2M1) {
      const Shorts nibbles = Shorts(restore_order(sizes | Bytes(Shorts(signs) >> 4)));
      store_low_bytes(to, nibbles | nibbles >> 4);
    } else {
      store(to, restore_order(sizes | signs));
    }
  }
}

// What `load_codes` counts in.
template <Element kElement>
constexpr float kCodeUnit = kElement == Element::kE4M3 ? 256.0f : 1.0f;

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
    return widen_float16(shifted ^ ((shifted + 0x80) & 0x4000));
  }
}

}  // namespace
}  // namespace fp8comm::cpu
