// The loops that compare words with their reference, and checksum them.
#pragma once

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

// Bit i says whether word i differs, of as many words as a vector has bytes.
template <int kWidth, typename Load>
FP8COMM_INLINE uint64_t unequal_bits(Load words, const uint8_t* reference) {
  const auto equal = [&](int i, auto lanes) {
    using Lanes = decltype(lanes);
    return Lanes(Lanes(words(i)) == load<Lanes>(reference + i * kVectorBytes));
  };
  if constexpr (kWidth == 1) {
    return top_bits(~equal(0, Bytes{}));
  } else if constexpr (kWidth == 2) {
    const SignedShorts lanes = {};
    return top_bits(~restore_order_of_shorts(saturate(equal(0, lanes), equal(1, lanes))));
  } else {
    const Ints lanes = {};
    return top_bits(~restore_order(saturate(saturate(equal(0, lanes), equal(1, lanes)),
                                            saturate(equal(2, lanes), equal(3, lanes)))));
  }
}

template <int kWidth, Cast kCast>
FP8COMM_LOOP int list_unequal(const uint8_t* source, const uint8_t* reference, int count,
                              uint8_t* cast, uint16_t* indices) {
  constexpr int kSourceWidth = kCast == Cast::kNone ? kWidth : 4, kAheadWords = 1024;
  constexpr DType kDType = kCast == Cast::kToFloat16 ? DType::kFloat16 : DType::kBFloat16;
  int found = 0;
  for (int64_t first = 0; first < count; first += kStep) {
    prefetch(source + first * kSourceWidth, kStep * kSourceWidth, kAheadWords * kSourceWidth);
    prefetch(reference + first * kWidth, kStep * kWidth, kAheadWords * kWidth);
    uint64_t bits = 0;
#pragma GCC unroll 4
    for (int lane = 0; lane < kStep; lane += kVectorBytes) {
      const int64_t at = first + lane;
      const auto words = [=](int i) {
        const uint8_t* const from = source + (at + i * kVectorBytes / kWidth) * kSourceWidth;
        if constexpr (kCast == Cast::kNone) return load<Bytes>(from);
        uint8_t* const to = cast + at * kWidth + i * kVectorBytes;
        store_values<kDType>(to, {fit_nan<kDType>(load<Floats>(from)),
                                  fit_nan<kDType>(load<Floats>(from + kVectorBytes))});
        return load<Bytes>(to);
      };
      bits |= unequal_bits<kWidth>(words, reference + at * kWidth) << lane;
    }
    const int before = found;
    found += __builtin_popcountll(bits);
    if (indices == nullptr) continue;
    // A branch on each change would be mispredicted, so some are listed whether they exist or not.
    uint16_t* next = indices + before;
    do {
#pragma GCC unroll 4
      for (int i = 0; i < kSpareIndices; ++i, bits &= bits - 1) {
        *next++ = first + __builtin_ctzll(bits | uint64_t{1} << 63);
      }
    } while (bits != 0);
  }
  return found;
}

int find_unequal(const Comparison& words, uint8_t* cast, uint16_t* indices) {
  const auto with = [&](auto list) {
    return list(words.source, words.reference, words.length, cast, indices);
  };
  if (words.cast == Cast::kToBFloat16) return with(list_unequal<2, Cast::kToBFloat16>);
  if (words.cast == Cast::kToFloat16) return with(list_unequal<2, Cast::kToFloat16>);
  return with_constant<2, 1, 4>(words.width,
                                [&](auto width) { return with(list_unequal<width, Cast::kNone>); });
}

uint32_t checksum(const uint8_t* bytes, int words) {
  uint32_t sum = 0;
  for (int i = 0; i < words; ++i) sum += checksum_term(i, load<uint32_t>(bytes + 4 * int64_t{i}));
  return sum;
}

uint32_t checksum_replaced(int width, const uint8_t* before, const uint8_t* after, int first,
                           int count) {
  return with_constant<2, 1, 4>(width, [=](auto size) {
    uint32_t sum = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t at = int64_t{i} * size;
      const uint32_t word = read_word(before + at, size);
      sum += checksum_term(first + i, word) & -uint32_t{word != read_word(after + at, size)};
    }
    return sum;
  });
}

void sum_changes(const uint16_t* indices, const uint32_t* before, const uint32_t* after, int count,
                 Applier& applier) {
  Applier sums = applier;  // A copy stays in registers.
  for (int i = 0; i < count; ++i) sums.add_terms(indices[i], before[i], after[i]);
  applier = sums;
}

}  // namespace
}  // namespace fp8comm::cpu
