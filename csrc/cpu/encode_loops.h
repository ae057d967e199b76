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

// Lane by lane, the largest magnitude in some vectors that lie `stride` bytes apart.
template <bool kShorts, int kVectors>
FP8COMM_INLINE Ints largest_across(const uint8_t* bytes, int64_t stride) {
  constexpr int32_t kMagnitude = kShorts ? 0x7FFF7FFF : 0x7FFFFFFF;
  Ints largest = load<Ints>(bytes) & kMagnitude;
  for (int i = 1; i < kVectors; ++i) {
    largest = larger<kShorts>(largest, load<Ints>(bytes + i * stride) & kMagnitude);
  }
  return largest;
}

// Each lane's largest magnitude, as a float32's bits.
template <bool kShorts>
FP8COMM_INLINE Ints widen_largest(Ints sizes, DType dtype) {
  if constexpr (!kShorts) return sizes;
  sizes = max(sizes & 0xFFFF, sizes >> 16);
  return dtype == DType::kFloat16 ? widen_float16_magnitudes(sizes) : sizes << 16;
}

FP8COMM_INLINE int32_t largest_lane(Ints lanes) {
  for (int left = kLanes; left > 1; left /= 2) {
    lanes = max(even_lanes(lanes, lanes), odd_lanes(lanes, lanes));
  }
  return lanes[0];
}

uint32_t find_largest(Values in, int64_t count) {
  // A core reads faster from several distant places at once than from one.
  constexpr int kStreams = 4;
  const int64_t stream_bytes = count / kStreams * item_size(in.dtype);
  return with_constant<true, false>(in.dtype != DType::kFloat32, [=](auto shorts) {
    Ints sizes = {};
    for (int64_t i = 0; i < stream_bytes; i += kVectorBytes) {
      sizes = larger<shorts>(sizes, largest_across<shorts, kStreams>(in.bytes + i, stream_bytes));
    }
    return largest_lane(widen_largest<shorts>(sizes, in.dtype));
  });
}

// Lane i is the largest of lanes [i * kWidth, (i + 1) * kWidth) of the input, zero past its end.
// It folds kWidth vectors in a tree, for about two shuffles a leaf. kVectors picks a branch.
template <bool kShorts, int kWidth, int kVectors = kWidth>
FP8COMM_INLINE Ints largest_of_each(const uint8_t* bytes, const uint8_t* end) {
  constexpr int kLeafVectors = kWidth > kLanes ? kWidth / kLanes : 1;
  // The input can only end between steps.
  if (kVectors * kVectorBytes >= kStep * (kShorts ? 2 : 4) && bytes >= end) return Ints{};
  if constexpr (kVectors == kLeafVectors) {
    return largest_across<kShorts, kVectors>(bytes, kVectorBytes);
  } else {
    constexpr int kHalf = kVectors / 2;
    const Ints a = largest_of_each<kShorts, kWidth, kHalf>(bytes, end);
    const Ints b = largest_of_each<kShorts, kWidth, kHalf>(bytes + kHalf * kVectorBytes, end);
    if constexpr (kWidth < kLanes) return larger<kShorts>(even_lanes(a, b), odd_lanes(a, b));
    const Fold folded = fold(a, b, kVectors / kLeafVectors);
    return larger<kShorts>(folded.some, folded.others);
  }
}

template <bool kShorts, int kShift>
uint32_t measure_granules(Values in, int count, uint32_t* amax) {
  constexpr int kSize = kShorts ? 2 : 4, kGranuleBytes = kSize << kShift;
  const uint8_t* const end = in.bytes + count * kSize;
  Ints overall = {};
  for (const uint8_t* from = in.bytes; from < end; from += kLanes * kGranuleBytes, amax += kLanes) {
    // The start of the next patch, or memory would be idle until `encode` fetches the rest.
    prefetch(in.bytes + (from - in.bytes) / 4, kLanes * kGranuleBytes / 4, kPatchSize * kSize);
    Ints sizes;
    if constexpr (kGranuleBytes < 4) {
      sizes = magnitudes(in.dtype == DType::kFloat16 ? load_float16(from) : load_bfloat16(from));
    } else {
      sizes =
          widen_largest<kShorts>(largest_of_each<kShorts, kGranuleBytes / 4>(from, end), in.dtype);
    }
    store(amax, sizes);
    overall = max(overall, sizes);
  }
  return largest_lane(overall);
}

uint32_t measure(Values in, int count, int granule_shift, uint32_t* amax) {
  return with_constant<7, 5, 4, 6, 3, 2, 1, 0>(granule_shift, [=](auto shift) {
    return in.dtype == DType::kFloat32 ? measure_granules<false, shift>(in, count, amax)
                                       : measure_granules<true, shift>(in, count, amax);
  });
}

void raise(const uint32_t* __restrict amax, int count, uint32_t* __restrict largest) {
  for (int i = 0; i < count; ++i) largest[i] = max(largest[i], amax[i]);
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
  } else if (codec.rule == Rule::kBf16) {
    choose_each<uint16_t>(amax, count, stored, enc, [](float a) { return bf16_scale(a); });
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
  const Words lanes = Words(lane_numbers());
  int i = 0;
  // As the scalar `uniform`, for as long as the index keeps its high half.
  const uint32_t high = (index >> 32) + (key >> 32);
  for (; i + kLanes <= count && (index + i + kLanes) >> 32 == index >> 32; i += kLanes) {
    const Words bits = mix(mix(lanes + uint32_t(index + i + key)) ^ high);
    store(dice + i, __builtin_convertvector(Ints(bits >> 8), Floats) * 0x1p-24f);
  }
  for (; i < count; ++i) dice[i] = uniform(key, index + i);
}

FP8COMM_INLINE Floats snap_to_grid(Grid grid, Floats sizes, Floats dice) {
  const Ints exponent =
      max(Ints(sizes) & int32_t{kInfBits}, splat((grid.min_exponent + 127) << 23));
  const Ints step = exponent - (grid.mantissa << 23);
  const Floats steps = sizes * Floats((254 << 23) - step);
  const Floats below = __builtin_convertvector(__builtin_convertvector(steps, Ints), Floats);
  return (steps - below > dice ? below + 1.0f : below) * Floats(step);
}

void snap(Element code_type, const float* __restrict in, int count, Factors enc,
          float* __restrict dice) {
  const bool is_cubic = code_type == Element::kCubic;
  const Grid grid = grid_of(code_type);
  const Ints limit = Ints(splat(is_cubic ? kTopLevel : grid.max));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats scaled = load<Floats>(in + i) * factors_at(enc, i, 0, enc.are_fine());
    const Floats sizes = Floats(min(magnitudes(scaled), limit)), rolled = load<Floats>(dice + i);
    const Floats chosen =
        is_cubic ? snap_to_cubes(sizes, rolled) : snap_to_grid(grid, sizes, rolled);
    store(dice + i, Ints(chosen) | (Ints(scaled) & INT32_MIN));
  }
}

template <Element kElement, DType kDType, bool kFine>
FP8COMM_LOOP void encode_values(const uint8_t* in, int count, int64_t ahead, Factors enc,
                                uint8_t* codes) {
  constexpr int kSize = item_size(kDType);
  // Unpacking is the cheapest way to widen, but moves elements among those of a coarse granule.
  constexpr bool kUnpacks = kDType == DType::kBFloat16 && !kFine;
  struct Half {
    SignedShorts codes, signs;
  };
  const auto round_half = [=](int64_t i, int lane) -> Half {
    const uint8_t* from = in + (i + lane) * kSize;
    if constexpr (kUnpacks) {
      const Shorts values = load<Shorts>(from);
      const Floats factors =
          unpack_factors(factor_at(enc, i, lane), factor_at(enc, i, lane + kLanes));
      const Pair sizes = unpack_bfloat16(values & 0x7FFF);
      return {round_to_codes<kElement>({sizes.first * factors, sizes.second * factors}),
              SignedShorts(values)};
    } else {
      const Floats a = load_values<kDType>(from), b = load_values<kDType>(from + kLanes * kSize);
      const Pair sizes = {Floats(magnitudes(a)) * factors_at(enc, i, lane, kFine),
                          Floats(magnitudes(b)) * factors_at(enc, i, lane + kLanes, kFine)};
      return {round_to_codes<kElement>(sizes), saturate(Ints(a), Ints(b))};
    }
  };
  const auto start = [=](int64_t i) {
    prefetch(in + i * kSize, 4 * kLanes * kSize, ahead * kSize);
    const Half front = round_half(i, 0), back = round_half(i, 2 * kLanes);
    return Rounded{front.codes, back.codes, saturate(front.signs, back.signs)};
  };
  pipeline(count, 4 * kLanes, start, [=](int64_t i, Rounded rounded) {
    uint8_t* to = codes + code_bytes<kElement>(i);
    prefetch(to, 1, kOutputAhead);
    const Bytes shuffled = finish_codes<kElement>(rounded);
    store_codes<kElement>(to,
                          kUnpacks ? restore_order_of_shorts(shuffled) : restore_order(shuffled));
  });
}

void encode(Element code_type, Values in, int count, int ahead, Factors enc, uint8_t* codes) {
  with_element(code_type, [=](auto element) {
    with_dtype(in.dtype, [=](auto dtype) {
      with_fineness(enc, [=](auto fine) {
        encode_values<decltype(element){}, decltype(dtype){}, fine>(in.bytes, count, ahead, enc,
                                                                    codes);
      });
    });
  });
}

}  // namespace
}  // namespace fp8comm::cpu
