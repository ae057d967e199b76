// The loops that turn scales and codes back into values, and add them up.
#pragma once

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

// A foreign NaN may have any payload, which `store_values` cannot take.
FP8COMM_INLINE float plain_nan(float value) { return value == value ? value : from_bits(kNanBits); }

void read_scales(const ScaleRule& rule, const uint8_t* __restrict stored, int count,
                 float* __restrict dec) {
  if (rule.codec.rule == Rule::kFloat) {
    for (int i = 0; i < count; ++i) dec[i] = plain_nan(load<float>(stored + 4 * i));
  } else if (rule.codec.rule == Rule::kBf16) {
    for (int i = 0; i < count; ++i) dec[i] = plain_nan(bf16_dec(load<uint16_t>(stored + 2 * i)));
  } else if (rule.codec.rule == Rule::kMx) {
    for (int i = 0; i < count; ++i) dec[i] = mx_dec(stored[i]);
  } else {
    // These scales are e4m3 codes themselves.
    int i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      const Pair units = load_codes<Element::kE4M3>(stored + i);
      const auto scale = [from_block = rule.tensor.from_block](Floats unit) {
        return fit_nan<DType::kBFloat16>(unit * kCodeUnit<Element::kE4M3> * from_block);
      };
      store(dec + i, scale(units.first));
      store(dec + i + kLanes, scale(units.second));
    }
    for (; i < count; ++i) dec[i] = plain_nan(nv_dec(stored[i], rule.tensor));
  }
}

// What is known of a patch's decoded values, from its factors alone.
enum class Range {
  kBFloat16,  // Each is within the limit, and exactly a bfloat16.
  kWithinLimit,
  kAny,
};

// Turns a patch's codes into values within ±limit.
template <Element kElement>
class Decoder {
 public:
  void prepare(const uint8_t* codes, Factors dec, int count, float limit) {
    int32_t largest = 0, any_bits = 0;
    uint32_t below_smallest = UINT32_MAX;
    for (int i = 0, last = max(count - 1, 0) >> dec.shift; i <= last; ++i) {
      if (kUnit != 1.0f) per_unit_[i] = dec.factors[i] * kUnit;
      const int32_t size = magnitude_bits(dec.factors[i]);
      largest = max(largest, size);
      // Zero wraps around, and so does not count. With a condition, GCC would not vectorise this.
      below_smallest = min(below_smallest, uint32_t(size) - 1);
      any_bits |= size;
    }
    codes_ = codes;
    dec_ = dec;
    limit_ = limit;
    // Nearly always, no code can reach the limit. But a damaged e5m2 code may be Inf.
    const bool is_within = kElement != Element::kE5M2 && from_bits(largest) <= limit / kCodeBound;
    const bool may_underflow = below_smallest < to_bits(0x1p-100f) - 1;
    // Only a cube has more digits than a bfloat16, and a power of two adds none.
    const bool is_exact = !kIsCubic && (any_bits & kMantissaBits) == 0 && !may_underflow;
    range_ = is_exact ? Range::kBFloat16 : Range::kWithinLimit;
    if (!is_within || (kUnit < 1.0f && may_underflow)) range_ = Range::kAny;
  }

  Range range() const { return range_; }

  // The caller passes on `range()` and the factors' fineness, as constants where it can.
  FP8COMM_INLINE Quad operator()(int64_t first, Range range, bool fine) const {
    const uint8_t* codes = codes_ + code_bytes<kElement>(first);
    prefetch(codes, 1, kPatchSize);
    const Quad units = {load_codes<kElement>(codes),
                        load_codes<kElement>(codes + code_bytes<kElement>(2 * kLanes))};
    if (__builtin_expect(range != Range::kAny, true)) {
      const Factors per_unit = {kUnit != 1.0f ? per_unit_ : dec_.factors, dec_.shift};
      return map(units, [&](Floats unit, int lane) {
        return unit * factors_at(per_unit, first, lane, fine);
      });
    }
    return map(units, [&](Floats unit, int lane) {
      return clamp(unit * kUnit * factors_at(dec_, first, lane, fine), splat(limit_));
    });
  }

 private:
  static constexpr float kUnit = kCodeUnit<kElement>;
  static constexpr bool kIsCubic = kElement == Element::kCubic;
  static constexpr float kCodeBound = kIsCubic ? 8 : 2 << grid_of(kElement).max_exponent;

  float per_unit_[kMaxGranules + kLanes];
  const uint8_t* codes_;
  Factors dec_;
  float limit_;
  Range range_;
};

template <DType kDType>
FP8COMM_INLINE void store_quad(uint8_t* out, int64_t first, Quad values, Range range) {
  constexpr int kPairBytes = 2 * kLanes * item_size(kDType);
  uint8_t* to = out + first * item_size(kDType);
  prefetch(to, 2 * kPairBytes, kOutputAhead);
  if (kDType == DType::kBFloat16 && range == Range::kBFloat16) {
    store(to, high_halves(values.front));
    store(to + kPairBytes, high_halves(values.back));
  } else {
    store_values<kDType>(to, values.front);
    store_values<kDType>(to + kPairBytes, values.back);
  }
}

template <Element kElement, DType kDType, bool kFine>
FP8COMM_LOOP void decode_values(const uint8_t* codes, int count, Factors dec,
                                uint8_t* __restrict out) {
  Decoder<kElement> decoder;
  decoder.prepare(codes, dec, count, largest_finite(kDType));
  const auto decode_in = [&](auto range) {
    pipeline(
        count, 4 * kLanes, [&](int64_t i) { return decoder(i, range, kFine); },
        [&](int64_t i, Quad values) { store_quad<kDType>(out, i, values, range); });
  };
  if constexpr (kDType == DType::kBFloat16 && kElement != Element::kCubic) {
    if (decoder.range() == Range::kBFloat16) return decode_in(Constant<Range::kBFloat16>{});
  }
  with_constant<Range::kAny, Range::kWithinLimit>(decoder.range(), decode_in);
}

void decode(Element code_type, const uint8_t* codes, int count, Factors dec, DType out_dtype,
            uint8_t* out) {
  with_element(code_type, [=](auto element) {
    with_dtype(out_dtype, [=](auto dtype) {
      with_fineness(dec, [=](auto fine) {
        decode_values<decltype(element){}, decltype(dtype){}, fine>(codes, count, dec, out);
      });
    });
  });
}

template <DType kSumDType>
FP8COMM_INLINE Quad load_plain_term(Values term, int64_t first) {
  return with_dtype(term.dtype, [=](auto dtype) {
    constexpr DType kDType = dtype;
    const uint8_t* from = term.bytes + first * item_size(kDType);
    prefetch(from, 4 * kLanes * item_size(kDType), kPatchSize);
    const auto get = [=](int lane) {
      const Floats values = load_values<kDType>(from + lane * item_size(kDType));
      // Every other NaN in a sum fits already.
      return kDType == DType::kBFloat16 ? values : fit_nan<kSumDType>(values);
    };
    return Quad{{get(0), get(kLanes)}, {get(2 * kLanes), get(3 * kLanes)}};
  });
}

// All terms in one pass, with the total in registers: their loads then wait for memory together.
template <Element kElement, DType kDType>
FP8COMM_LOOP void add_terms(const Sum sum, int count, uint8_t* out) {
  Decoder<kElement> decoders[kMaxTerms];
  for (int t = 0; t < sum.num_terms; ++t) {
    const Term& term = sum.terms[t];
    if (term.dec.factors) decoders[t].prepare(term.values.bytes, term.dec, count, kFloatMax);
  }
  const float factor = plain_nan(sum.factor), divisor = plain_nan(sum.divisor);
  // Multiplying is much faster, and the same where the reciprocal is exact.
  const float reciprocal = 1.0f / divisor;
  const bool divides = ((to_bits(divisor) | to_bits(reciprocal)) & kMantissaBits) != 0;

  for (int64_t i = 0; i < count; i += 4 * kLanes) {
    const auto load_term = [&](int t) {
      const Term& term = sum.terms[t];
      if (!term.dec.factors) return load_plain_term<kDType>(term.values, i);
      const Decoder<kElement>& decoder = decoders[t];
      const Range range = decoder.range();
      return term.dec.are_fine() ? decoder(i, range, true) : decoder(i, range, false);
    };
    Quad total = load_term(0);
    for (int t = 1; t < sum.num_terms; ++t) total = total + load_term(t);
    if (factor != 1.0f) total = map(total, [=](Floats v, int) { return v * factor; });
    total = divides ? map(total, [=](Floats v, int) { return v / divisor; })
                    : map(total, [=](Floats v, int) { return v * reciprocal; });
    store_quad<kDType>(out, i, total, Range::kAny);
  }
}

void add_up(Element code_type, const Sum& sum, int count, DType out_dtype, uint8_t* out) {
  with_element(code_type, [&](auto element) {
    with_dtype(out_dtype,
               [&](auto dtype) { add_terms<decltype(element){}, dtype>(sum, count, out); });
  });
}

}  // namespace
}  // namespace fp8comm::cpu
