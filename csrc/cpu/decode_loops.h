// The loops that turn scales and codes back into values, and add them up.
#pragma once

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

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

// Turns a patch's codes into values within ±limit.
template <Element kElement>
class Decoder {
 public:
  void prepare(Factors dec, int count, float limit) {
    int32_t largest = 0;
    for (int i = 0, last = (count - 1) >> dec.shift; i <= last; ++i) {
      per_unit_[i] = dec.factors[i] * kUnit;
      largest = max(largest, int32_t(magnitude_bits(dec.factors[i])));
    }
    dec_ = dec;
    limit_ = limit;
    // Nearly always, no code can reach the limit. But a damaged e5m2 code may be Inf.
    is_within_limit_ = kElement != Element::kE5M2 && from_bits(largest) <= limit / kCodeBound;
  }

  // The elements from `first + lane` on, as for `factor_at`.
  FP8COMM_INLINE Pair operator()(const uint8_t* codes, int first, int lane) const {
    const Pair units = load_codes<kElement>(codes + code_bytes<kElement>(first + lane));
    if (__builtin_expect(is_within_limit_, true)) {
      const Factors per_unit = {per_unit_, dec_.shift};
      return {units.first * factor_at(per_unit, first, lane),
              units.second * factor_at(per_unit, first, lane + kLanes)};
    }
    return {clamp(units.first * kUnit * factor_at(dec_, first, lane), splat(limit_)),
            clamp(units.second * kUnit * factor_at(dec_, first, lane + kLanes), splat(limit_))};
  }

 private:
  static constexpr float kUnit = kCodeUnit<kElement>;
  static constexpr float kCodeBound = 2 << grid_of(kElement).max_exponent;

  float per_unit_[kMaxGranules];
  Factors dec_;
  float limit_;
  bool is_within_limit_;
};

template <Element kElement, DType kDType>
void decode_values(const uint8_t* codes, int count, Factors dec, uint8_t* __restrict out) {
  constexpr int kSize = item_size(kDType);
  Decoder<kElement> decoder;
  decoder.prepare(dec, count, largest_finite(kDType));
  for (int i = 0; i < count; i += 2 * kLanes) {
    prefetch(codes + code_bytes<kElement>(i), 1, kPatchSize);
    store_values<kDType>(out + i * kSize, decoder(codes, i, 0));
  }
}

void decode(Element code_type, const uint8_t* codes, int count, Factors dec, DType out_dtype,
            uint8_t* out) {
  with_element(code_type, [=](auto element) {
    with_dtype(out_dtype, [=](auto dtype) {
      decode_values<decltype(element){}, dtype>(codes, count, dec, out);
    });
  });
}

// All terms in one pass, with the total in registers: their loads then wait for memory together.
template <Element kElement, DType kDType>
void add_terms(const Sum sum, int count, uint8_t* out) {
  Decoder<kElement> decoders[kMaxTerms];
  for (int t = 0; t < sum.num_terms; ++t) {
    if (sum.terms[t].dec.factors) decoders[t].prepare(sum.terms[t].dec, count, kFloatMax);
  }
  // Multiplying is much faster, and the same where the reciprocal is exact.
  const float reciprocal = 1.0f / sum.divisor;
  const bool multiplies = ((to_bits(sum.divisor) | to_bits(reciprocal)) & kMantissaBits) == 0;
  const auto finish = [&](Floats total) {
    total *= sum.factor;
    return fit_nan<kDType>(multiplies ? total * reciprocal : total / sum.divisor);
  };

  for (int i = 0; i < count; i += 4 * kLanes) {
    // Adding to -0 changes no number, not even a zero's sign.
    Floats a = splat(-0.0f), b = a, c = a, d = a;
    const auto add = [&](Pair front, Pair back) {
      a += front.first, b += front.second, c += back.first, d += back.second;
    };
    for (int t = 0; t < sum.num_terms; ++t) {
      const Values term = sum.terms[t].values;
      if (sum.terms[t].dec.factors) {
        prefetch(term.bytes + code_bytes<kElement>(i), 1, kPatchSize);
        add(decoders[t](term.bytes, i, 0), decoders[t](term.bytes, i, 2 * kLanes));
        continue;
      }
      with_dtype(term.dtype, [&](auto dtype) {
        constexpr int kBytes = kLanes * item_size(dtype);
        const uint8_t* from = term.bytes + i * item_size(dtype);
        prefetch(from, 4 * kBytes, kPatchSize);
        add({load_values<dtype>(from), load_values<dtype>(from + kBytes)},
            {load_values<dtype>(from + 2 * kBytes), load_values<dtype>(from + 3 * kBytes)});
      });
    }
    store_values<kDType>(out + i * item_size(kDType), {finish(a), finish(b)});
    store_values<kDType>(out + (i + 2 * kLanes) * item_size(kDType), {finish(c), finish(d)});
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
