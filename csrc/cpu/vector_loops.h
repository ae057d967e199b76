// The one source of every instruction set's Loops. The plain loops are the compiler's to vectorise.
#pragma once

#include "codec/stochastic.h"
#include "cpu/convert.h"

namespace fp8comm::cpu {
namespace {

template <auto kValue>
struct Constant {
  constexpr operator decltype(kValue)() const { return kValue; }
};

// Calls `body` with `value` as a compile-time constant.
template <auto kFirst, auto... kOthers, typename Body>
FP8COMM_INLINE auto with_constant(decltype(kFirst) value, Body body) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (value != kFirst) return with_constant<kOthers...>(value, body);
  }
  return body(Constant<kFirst>{});
}

template <typename Body>
FP8COMM_INLINE auto with_dtype(DType dtype, Body body) {
  return with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32>(dtype, body);
}

template <typename Body>
FP8COMM_INLINE void with_element(Element element, Body body) {
  with_constant<Element::kE4M3, Element::kE5M2, Element::kE2M1, Element::kInt8>(element, body);
}

// Asks for what follows `ahead` bytes after a range. It need not exist.
FP8COMM_INLINE void prefetch(const uint8_t* range, int bytes, int ahead) {
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(range) + ahead + line));
  }
}

template <typename Visit>
FP8COMM_INLINE void for_each_value(Values in, int count, Visit visit) {
  with_dtype(in.dtype, [=](auto dtype) {
    constexpr int kSize = item_size(dtype);
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch(in.bytes + i * kSize, 1, kPatchSize * kSize);
      visit(i, load_values<dtype>(in.bytes + i * kSize));
    }
    for (; i < count; ++i) visit(i, load_value<dtype>(in.bytes + i * kSize));
  });
}

void widen(Values in, int count, float* out) {
  for_each_value(in, count, [=](int i, auto value) { store(out + i, value); });
}

void accumulate(Values in, int count, float weight, float* sum) {
  for_each_value(in, count, [=](int i, auto value) {
    store(sum + i, load<decltype(value)>(sum + i) + value * weight);
  });
}

void narrow(const float* in, int count, DType out_dtype, uint8_t* out) {
  with_dtype(out_dtype, [=](auto dtype) {
    constexpr int kSize = item_size(dtype);
    const auto get = [=](const float* from) {
      const Floats values = load<Floats>(from);
      if (dtype != DType::kBFloat16) return values;
      return values == values ? values : Floats(splat(int32_t{kNanBits}));
    };
    int i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      store_values<dtype>(out + i * kSize, {get(in + i), get(in + i + kLanes)});
    }
    if (i == count) return;
    float tail[2 * kLanes] = {};
    memcpy(tail, in + i, (count - i) * sizeof(float));
    store_values<dtype>(reinterpret_cast<uint8_t*>(tail), {get(tail), get(tail + kLanes)});
    memcpy(out + i * kSize, tail, (count - i) * kSize);
  });
}

void zero_nonfinite(const float* in, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = finite_or_zero(in[i]);
}

void clamp_finite(float* values, int count, float limit) {
  for (int i = 0; i < count; ++i) {
    values[i] = is_finite(values[i]) ? fp8comm::clamp(values[i], limit) : values[i];
  }
}

void rescale(float* values, int count, float factor, float divisor) {
  for (int i = 0; i < count; ++i) values[i] = values[i] * factor / divisor;
}

void keep_loss(const float* values, int count, DType dtype, float* decoded) {
  const uint32_t overflow = dtype == DType::kBFloat16  ? 0x7F7F8000u
                            : dtype == DType::kFloat16 ? to_bits(65520.0f)
                                                       : kInfBits;
  for (int i = 0; i < count; ++i) {
    const float lost = values[i] - decoded[i];
    decoded[i] = magnitude_bits(lost) < overflow ? lost : 0.0f;
  }
}

void roll_dice(uint64_t key, uint64_t index, int count, float* dice) {
  for (int i = 0; i < count; ++i) dice[i] = uniform(key, index + i);
}

template <typename Stored, typename Choose>
FP8COMM_INLINE void choose_each(const uint32_t* __restrict amax, int count,
                                uint8_t* __restrict stored, float* __restrict enc, Choose choose) {
  for (int i = 0; i < count; ++i) {
    const Scale scale = choose(from_bits(amax[i]));
    store(stored + i * sizeof(Stored), static_cast<Stored>(scale.stored));
    enc[i] = scale.enc;
  }
}

void choose_scales(const ScaleRule& rule, const uint32_t* amax, int count, uint8_t* stored,
                   float* enc) {
  const Codec codec = rule.codec;
  if (codec.rule == Rule::kFloat) {
    choose_each<uint32_t>(amax, count, stored, enc,
                          [=](float a) { return float_scale(codec.element, a, codec.pow2); });
  } else if (codec.rule == Rule::kMx) {
    choose_each<uint8_t>(amax, count, stored, enc,
                         [=](float a) { return mx_scale(codec.element, a, codec.floor_scale); });
  } else {
    choose_each<uint8_t>(amax, count, stored, enc,
                         [=](float a) { return nv_scale(a, rule.tensor, rule.stochastic); });
  }
}

void read_scales(const ScaleRule& rule, const uint8_t* __restrict stored, int count,
                 float* __restrict dec) {
  // A foreign NaN may have any payload, which `store_values` cannot take.
  const auto plain_nan = [](float value) { return value == value ? value : from_bits(kNanBits); };
  if (rule.codec.rule == Rule::kFloat) {
    for (int i = 0; i < count; ++i) dec[i] = plain_nan(load<float>(stored + 4 * i));
  } else if (rule.codec.rule == Rule::kMx) {
    for (int i = 0; i < count; ++i) dec[i] = mx_dec(stored[i]);
  } else {
    for (int i = 0; i < count; ++i) dec[i] = plain_nan(nv_dec(stored[i], rule.tensor));
  }
}

// Magnitudes order as their bits do, so 16-bit types are compared as they are, two to a lane.
template <bool kShorts>
FP8COMM_INLINE Ints larger(Ints a, Ints b) {
  return kShorts ? Ints(max(SignedShorts(a), SignedShorts(b))) : max(a, b);
}

// Lane i is the largest of lanes [i * kWidth, (i + 1) * kWidth) of the input, zero past its end.
// Each level of the tree halves its input, so the cost is about two shuffles for each leaf.
template <bool kShorts, int kWidth, int kLeafVectors>
FP8COMM_INLINE Ints largest_of_each(const uint8_t* bytes, int offset, int end) {
  if constexpr (kWidth == kLeafVectors) {
    constexpr int32_t kMagnitude = kShorts ? 0x7FFF7FFF : 0x7FFFFFFF;
    if (offset >= end) return Ints{};
    Ints largest = load<Ints>(bytes + offset) & kMagnitude;
    for (int i = 1; i < kLeafVectors; ++i) {
      largest =
          larger<kShorts>(largest, load<Ints>(bytes + offset + i * kVectorBytes) & kMagnitude);
    }
    return largest;
  } else {
    constexpr int kHalf = kWidth / 2;
    const Ints a = largest_of_each<kShorts, kHalf, kLeafVectors>(bytes, offset, end);
    const Ints b =
        largest_of_each<kShorts, kHalf, kLeafVectors>(bytes, offset + kHalf * kVectorBytes, end);
    return larger<kShorts>(even_lanes(a, b), odd_lanes(a, b));
  }
}

template <bool kShorts, int kShift>
uint32_t measure_granules(Values in, int count, uint32_t* amax) {
  constexpr int kWidth = (1 << kShift) / (kShorts ? 2 : 1);
  constexpr int kLeafVectors = kWidth > kLanes ? kWidth / kLanes : 1;
  const int end = count * (kShorts ? 2 : 4);
  Ints overall = {};
  for (int offset = 0; offset < end; offset += kWidth * kVectorBytes, amax += kLanes) {
    Ints sizes = largest_of_each<kShorts, kWidth, kLeafVectors>(in.bytes, offset, end);
    if constexpr (kShorts) {
      sizes = max(sizes & 0xFFFF, sizes >> 16);
      sizes = in.dtype == DType::kFloat16 ? widen_float16_magnitudes(sizes) : sizes << 16;
    }
    store(amax, sizes);
    overall = max(overall, sizes);
  }
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    overall = max(even_lanes(overall, overall), odd_lanes(overall, overall));
  }
  return overall[0];
}

uint32_t measure(Values in, int count, int granule_shift, uint32_t* amax) {
  return with_constant<4, 5, 6, 7>(granule_shift, [=](auto shift) {
    return in.dtype == DType::kFloat32 ? measure_granules<false, shift>(in, count, amax)
                                       : measure_granules<true, shift>(in, count, amax);
  });
}

// The factor of the element `lane` places after element `first`, which starts a step.
FP8COMM_INLINE float factor_at(Factors factors, int first, int lane) {
  return factors.factors[(first + (lane & -(1 << kMinShift))) >> factors.shift];
}

void snap(Element code_type, const float* __restrict in, int count, Factors enc,
          float* __restrict dice) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = load<Floats>(in + i) * factor_at(enc, i, 0);
    const Grid grid = grid_of(code_type);
    const Ints sizes = min(magnitudes(scaled), Ints(splat(grid.max)));
    const Ints exponent = max(sizes & int32_t{kInfBits}, splat((grid.min_exponent + 127) << 23));
    const Ints step = exponent - (grid.mantissa << 23);
    const Floats steps = Floats(sizes) * Floats((254 << 23) - step);
    const Floats below = __builtin_convertvector(__builtin_convertvector(steps, Ints), Floats);
    const Floats chosen = steps - below > load<Floats>(dice + i) ? below + 1.0f : below;
    store(dice + i, Ints(chosen * Floats(step)) | (Ints(scaled) & INT32_MIN));
  }
}

template <Element kElement, DType kDType>
void encode_values(const uint8_t* in, int count, Factors enc, uint8_t* codes) {
  constexpr int kSize = item_size(kDType);
  for (int i = 0; i < count; i += 4 * kLanes) {
    // `measure` has little else to do but wait, so its input is fetched meanwhile.
    prefetch(in + i * kSize, 4 * kLanes * kSize, kPatchSize * kSize);
    const auto scaled = [&](int lane) {
      return load_values<kDType>(in + (i + lane) * kSize) * factor_at(enc, i, lane);
    };
    store_codes<kElement>(codes, scaled(0), scaled(kLanes), scaled(2 * kLanes), scaled(3 * kLanes));
    codes += code_bytes<kElement>(4 * kLanes);
  }
}

void encode(Element code_type, Values in, int count, Factors enc, uint8_t* codes) {
  with_element(code_type, [=](auto element) {
    with_dtype(in.dtype, [=](auto dtype) {
      encode_values<decltype(element){}, dtype>(in.bytes, count, enc, codes);
    });
  });
}

template <Element kElement, DType kDType, bool kAdd>
void decode_values(const uint8_t* codes, int count, Factors dec, uint8_t* out) {
  constexpr int kSize = item_size(kDType);
  const Floats limit = splat(largest_finite(kDType));
  for (int i = 0; i < count; i += 2 * kLanes) {
    prefetch(codes, 1, kPatchSize);
    Pair values = load_codes<kElement>(codes);
    values.first = clamp(values.first * factor_at(dec, i, 0), limit);
    values.second = clamp(values.second * factor_at(dec, i, kLanes), limit);
    if constexpr (kAdd) {
      values.first += load<Floats>(out);
      values.second += load<Floats>(out + kVectorBytes);
    }
    store_values<kDType>(out, values);
    codes += code_bytes<kElement>(2 * kLanes);
    out += 2 * kLanes * kSize;
  }
}

void decode(Element code_type, const uint8_t* codes, int count, Factors dec, DType out_dtype,
            uint8_t* out) {
  with_element(code_type, [=](auto element) {
    with_dtype(out_dtype, [=](auto dtype) {
      decode_values<decltype(element){}, dtype, false>(codes, count, dec, out);
    });
  });
}

void decode_add(Element code_type, const uint8_t* codes, int count, Factors dec, float* sum) {
  with_element(code_type, [=](auto element) {
    decode_values<element, DType::kFloat32, true>(codes, count, dec,
                                                  reinterpret_cast<uint8_t*>(sum));
  });
}

constexpr Loops kLoops = {widen,   accumulate, narrow,    zero_nonfinite, clamp_finite,
                          rescale, keep_loss,  roll_dice, choose_scales,  read_scales,
                          measure, snap,       encode,    decode,         decode_add};

}  // namespace
}  // namespace fp8comm::cpu
