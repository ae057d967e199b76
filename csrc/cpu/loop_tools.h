// What the loops share: constants for run-time choices, prefetching, and factors.
#pragma once

#include "cpu/convert.h"

// For a loop made of lambdas, which the compiler would stop inlining as the file grows.
#define FP8COMM_LOOP __attribute__((noinline, flatten))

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
  with_constant<Element::kE4M3, Element::kE5M2, Element::kE2M1, Element::kInt8, Element::kCubic>(
      element, body);
}

template <typename Body>
FP8COMM_INLINE void with_fineness(Factors factors, Body body) {
  with_constant<false, true>(factors.are_fine(), body);
}

// Calls `finish(i, start(i))` for each multiple of `stride` below `count`, but starts each turn
// before it finishes the last. One turn's chain of instructions is too long to keep a core busy.
template <typename Start, typename Finish>
FP8COMM_INLINE void pipeline(int64_t count, int stride, Start start, Finish finish) {
  auto started = start(0);
  int64_t i = 0;
  for (; i + stride < count; i += stride) {
    const auto next = start(i + stride);
    finish(i, started);
    started = next;
  }
  finish(i, started);
}

// A store waits for its cache line as a load does, so the loops fetch their output too.
constexpr int kOutputAhead = 4096;

// Asks for what follows `ahead` bytes after a range, into this level of the cache. It need not
// exist.
template <int kLevel = 1>
FP8COMM_INLINE void prefetch(const uint8_t* range, int bytes, int64_t ahead) {
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(range) + ahead + line),
                       0, 4 - kLevel);
  }
}

// The factor of the element `lane` places after element `first`, a multiple of 4 * kLanes.
//
// Loops count in 64 bits, and this shifts the two apart, so that a turn costs one shift in all.
FP8COMM_INLINE float factor_at(Factors factors, int64_t first, int64_t lane) {
  const float* turn = factors.factors + (first >> factors.shift);
  return turn[(lane & -(1 << kCoarseShift)) >> factors.shift];
}

// Likewise for a vector of elements. For fine granules, it reads a whole vector of factors.
FP8COMM_INLINE Floats factors_at(Factors factors, int64_t first, int64_t lane, bool fine) {
  if (!fine) return splat(factor_at(factors, first, lane));
  const float* turn = factors.factors + (first >> factors.shift);
  return shuffle_lanes(load<Floats>(turn + (lane >> factors.shift)),
                       lane_numbers() >> factors.shift);
}

}  // namespace
}  // namespace fp8comm::cpu
