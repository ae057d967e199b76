// The loops that measure blocks, choose their scales and round to codes.
#pragma once

#include "codec/stochastic.h"
#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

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

template <typename Stored, typename Choose>
FP8COMM_INLINE void choose_each(const uint32_t* __restrict amax, int count,
                                uint8_t* __restrict stored, float* __restrict enc, Choose choose) {
  for (int i = 0; i < count; ++i) {
    const Scale scale = choose(from_bits(amax[i]));
    store(stored + i * sizeof(Stored), static_cast<Stored>(scale.stored));
    enc[i] = scale.enc;
  }
}

// Block scales are finite and not negative, which spares the conversions their special cases.
struct PositiveE4M3 {
  static constexpr Grid kGrid = grid_of(Element::kE4M3);
  static FP8COMM_INLINE uint32_t code(float value) {
    return round_magnitude<kGrid.mantissa, kGrid.min_exponent>(to_bits(value));
  }
  static FP8COMM_INLINE float value(uint32_t code) {
    return widen_magnitude<kGrid.mantissa, kGrid.min_exponent>(code);
  }
};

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
    with_constant<false, true>(rule.stochastic, [=, tensor = rule.tensor](auto round_up) {
      choose_each<uint8_t>(amax, count, stored, enc,
                           [=](float a) { return nv_scale<PositiveE4M3>(a, tensor, round_up); });
    });
  }
}

void roll_dice(uint64_t key, uint64_t index, int count, float* dice) {
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  int i = 0;
  // As the scalar `uniform`, for as long as the index keeps its high half.
  const uint32_t high = (index >> 32) + (key >> 32);
  for (; i + kLanes <= count && (index + i + kLanes) >> 32 == index >> 32; i += kLanes) {
    const Words bits = mix(mix(lanes + uint32_t(index + i + key)) ^ high);
    store(dice + i, __builtin_convertvector(Ints(bits >> 8), Floats) * 0x1p-24f);
  }
  for (; i < count; ++i) dice[i] = uniform(key, index + i);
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
void encode_values(const uint8_t* in, int count, int ahead, Factors enc, uint8_t* codes) {
  constexpr int kSize = item_size(kDType);
  for (int i = 0; i < count; i += 4 * kLanes) {
    prefetch(in + i * kSize, 4 * kLanes * kSize, ahead * kSize);
    const auto scaled = [&](int lane) {
      return load_values<kDType>(in + (i + lane) * kSize) * factor_at(enc, i, lane);
    };
    store_codes<kElement>(codes, scaled(0), scaled(kLanes), scaled(2 * kLanes), scaled(3 * kLanes));
    codes += code_bytes<kElement>(4 * kLanes);
  }
}

void encode(Element code_type, Values in, int count, int ahead, Factors enc, uint8_t* codes) {
  with_element(code_type, [=](auto element) {
    with_dtype(in.dtype, [=](auto dtype) {
      encode_values<decltype(element){}, dtype>(in.bytes, count, ahead, enc, codes);
    });
  });
}

}  // namespace
}  // namespace fp8comm::cpu
