// What the loops share: constants for run-time choices, prefetching, and factors.
#pragma once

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

// The factor of the element `lane` places after element `first`, which starts a step.
FP8COMM_INLINE float factor_at(Factors factors, int first, int lane) {
  return factors.factors[(first + (lane & -(1 << kMinShift))) >> factors.shift];
}

}  // namespace
}  // namespace fp8comm::cpu
