// Vectors of floats to and from the plain tensor's types and the element types.
#pragma once

#include "cpu/cubes.h"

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

// Rounds floats to bfloat16, given their halves. An odd value's last bit lifts a tie above the
// half.
FP8COMM_INLINE Shorts round_halves(Shorts kept, Shorts dropped) {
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
constexpr int64_t code_bytes(int64_t count) {
  return kElement == Element::kE2M1 ? count >> 1 : count;
}

// The codes of magnitudes, in `saturate`'s order, before they are limited to MAX's. None is NaN.
//
// As in the scalar round_magnitude, adding an anchor whose last place is the element type's step
// does the rounding.
template <Element kElement>
FP8COMM_INLINE SignedShorts round_to_codes(Pair sizes) {
  const auto steps = [](Floats size, float anchor) {
    return Ints(size + anchor) - Ints(splat(anchor));
  };
  if constexpr (kElement == Element::kInt8) {
    return saturate(steps(sizes.first, 0x1p23f), steps(sizes.second, 0x1p23f));
  } else if constexpr (kElement == Element::kCubic) {
    return saturate(nearest_cubes(sizes.first), nearest_cubes(sizes.second));
  } else if constexpr (kElement == Element::kE2M1) {
    // The sum's last place doubles at 2, as e2m1's does. But it fails to at 4, so what rounds to 6
    // is marked as -1.
    const auto code = [=](Floats size) { return size > 5.0f ? -1 : steps(size, 0x1p23f - 2); };
    return saturate(code(sizes.first), code(sizes.second));
  } else {
    // Each binade has its anchor. The sum's high half then holds the binade, and its low half
    // counts steps, from minus what the lowest binade will add to the code.
    constexpr int kMantissa = grid_of(kElement).mantissa, kDropped = 23 - kMantissa;
    constexpr int kSmallestNormal = grid_of(kElement).min_exponent + 127;
    constexpr uint16_t kFirstStep = -((kSmallestNormal + kDropped) << kMantissa);
    const Floats to_anchor = Floats(splat((127 + kDropped) << 23 | kFirstStep));
    // A float32's exponent starts at bit 7 of its high half, which leaves each code this far left.
    constexpr int kShift = 7 - kMantissa;
    const auto shifted_code = [&](Floats size) {
      const Ints binade = max(Ints(size) & int32_t{kInfBits}, splat(kSmallestNormal << 23));
      return add_halves(Ints(multiply_add(Floats(binade), to_anchor, size)), 1 << kShift);
    };
    return saturate(shifted_code(sizes.first), shifted_code(sizes.second)) >> kShift;
  }
}

// A vector of codes in the making, in `saturate`'s order. Only the top bit of a sign counts.
struct Rounded {
  SignedShorts front, back;
  Bytes signs;
};

// Limits the codes to MAX's, and gives them their signs. For e2m1, each takes a byte.
template <Element kElement>
FP8COMM_INLINE Bytes finish_codes(Rounded rounded) {
  const Bytes sizes = saturate(rounded.front, rounded.back), signs = rounded.signs;
  if constexpr (kElement == Element::kInt8 || kElement == Element::kCubic) {
    return SignedBytes(signs) < 0 ? -sizes : sizes;
  } else if constexpr (kElement == Element::kE2M1) {
    const Bytes codes = Bytes(min(SignedBytes(sizes), SignedBytes{} + 6)) & 7;
    return codes | Bytes(Shorts(signs) >> 4 & 0x0808);
  } else {
    constexpr uint8_t kMaxCode = kElement == Element::kE4M3 ? 0x7E : 0x7B;
    return min(sizes, Bytes{} + kMaxCode) | (signs & 0x80);
  }
}

template <Element kElement>
FP8COMM_INLINE void store_codes(uint8_t* to, Bytes codes) {
  kElement == Element::kE2M1 ? store_nibbles(to, codes) : store(to, codes);
}

// What `load_codes` counts in.
template <Element kElement>
constexpr float kCodeUnit = kElement == Element::kE4M3    ? 256.0f
                            : kElement == Element::kCubic ? cube(kRootStep)
                                                          : 1.0f;

template <Element kElement>
FP8COMM_INLINE Pair load_codes(const uint8_t* from) {
  if constexpr (kElement == Element::kInt8) {
    return {__builtin_convertvector(load_signed_bytes(from), Floats),
            __builtin_convertvector(load_signed_bytes(from + kLanes), Floats)};
  } else if constexpr (kElement == Element::kCubic) {
    const Pair roots = load_codes<Element::kInt8>(from);
    return {cube(roots.first), cube(roots.second)};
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
