// Vector types of FP8COMM_VECTOR_BYTES, and what each instruction set must define on them.
//
// This header and those that build on it are compiled once per instruction set. So they keep
// everything in an unnamed namespace and call no inline function that the linker could share, such
// as std::min: one file's AVX-512 copy might be the one that it keeps.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/loops.h"

#if defined(__clang__)
#define FP8COMM_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FP8COMM_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

namespace fp8comm::cpu {
namespace {

constexpr int kVectorBytes = FP8COMM_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using SignedShorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));

// As many floats as there are Shorts.
struct Pair {
  Floats first, second;
};

// As many floats as there are Bytes.
struct Quad {
  Pair front, back;
};

// Replaces each vector by `change(vector, the number of its first lane)`.
template <typename Change>
FP8COMM_INLINE Quad map(Quad q, Change change) {
  return {{change(q.front.first, 0), change(q.front.second, kLanes)},
          {change(q.back.first, 2 * kLanes), change(q.back.second, 3 * kLanes)}};
}

FP8COMM_INLINE Quad operator+(Quad a, Quad b) {
  return {{a.front.first + b.front.first, a.front.second + b.front.second},
          {a.back.first + b.back.first, a.back.second + b.back.second}};
}

template <typename T>
FP8COMM_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
FP8COMM_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Subtracting zero changes no number, not even -0.
FP8COMM_INLINE Floats splat(float value) { return value - Floats{}; }
FP8COMM_INLINE Ints splat(int32_t value) { return value - Ints{}; }

FP8COMM_INLINE Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Of floats, both return `b` if it is NaN.
template <typename V>
FP8COMM_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
FP8COMM_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// All keep the order of their lanes.
FP8COMM_INLINE Floats load_bfloat16(const uint8_t* from);
FP8COMM_INLINE Ints load_signed_bytes(const uint8_t* from);
FP8COMM_INLINE Shorts load_signed_bytes_as_shorts(const uint8_t* from);
FP8COMM_INLINE Floats load_float16(const uint8_t* from);
FP8COMM_INLINE Ints load_nibbles(const uint8_t* from);  // Any bits may lie above each.
FP8COMM_INLINE Floats load_e2m1(const uint8_t* from);
FP8COMM_INLINE void store_nibbles(uint8_t* to, Bytes nibbles);
FP8COMM_INLINE void store_crumbs(uint8_t* to, Bytes crumbs);  // A crumb is two bits.
FP8COMM_INLINE Pair widen_shorts(SignedShorts shorts);
FP8COMM_INLINE Ints floor_ints(Floats values);
FP8COMM_INLINE Pair widen_float16(Shorts halves);
FP8COMM_INLINE Shorts narrow_to_float16(Pair values);
FP8COMM_INLINE Shorts narrow_to_bfloat16(Pair values);
FP8COMM_INLINE Shorts high_halves(Pair values);
FP8COMM_INLINE Ints even_lanes(Ints a, Ints b);
FP8COMM_INLINE Ints odd_lanes(Ints a, Ints b);
FP8COMM_INLINE uint64_t top_bits(Bytes bytes);  // Of bytes whose bits are all equal.
// `a * b + c`, fused where that is faster; so only for exact products, or for estimates.
FP8COMM_INLINE Floats multiply_add(Floats a, Floats b, Floats c);
// Each lane's high half plus `weight` times its low half, both signed.
FP8COMM_INLINE Ints add_halves(Ints lanes, int weight);
// A third of each lane's high half, rounded down; the low halves are zero. No lane is negative.
FP8COMM_INLINE Ints thirds_of_high_halves(Ints lanes);
// The sums of neighbouring products.
FP8COMM_INLINE Ints multiply_pairs(SignedShorts a, SignedShorts b);

// One level of a tree that reduces kLanes vectors to a lane each, in order. `a` and `b` stand for
// `leaves` of them together. Lanes that meet in the result come from the same leaf.
struct Fold {
  Ints some, others;
};
FP8COMM_INLINE Fold fold(Ints a, Ints b, int leaves);

// Lane i of the result is lane `order[i]` of the input.
FP8COMM_INLINE Floats shuffle_lanes(Floats values, Ints order);

// These narrow signed lanes, saturating. They may shuffle them: `restore_order` undoes both steps,
// and `restore_order_of_shorts` only the second.
FP8COMM_INLINE SignedShorts saturate(Ints a, Ints b);
FP8COMM_INLINE Bytes saturate(SignedShorts a, SignedShorts b);
FP8COMM_INLINE Bytes restore_order(Bytes bytes);
FP8COMM_INLINE Bytes restore_order_of_shorts(Bytes bytes);
// Shuffles the lanes so that `saturate` puts them back.
FP8COMM_INLINE Pair unpack_bfloat16(Shorts values);
// The factors for both of its vectors, from those of the first and the second half of the values.
FP8COMM_INLINE Floats unpack_factors(float first, float second);

constexpr float kE2M1Values[16] = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                   -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};

}  // namespace
}  // namespace fp8comm::cpu
