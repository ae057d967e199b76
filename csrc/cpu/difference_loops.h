// The loops that take values beside their base or their snapshot.
#pragma once

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

// Also asks for what follows a patch later.
template <DType kDType>
FP8COMM_INLINE Pair load_pair(const uint8_t* values, int64_t first) {
  constexpr int kSize = item_size(kDType);
  const uint8_t* from = values + first * kSize;
  prefetch(from, 2 * kLanes * kSize, kPatchSize * kSize);
  return {load_values<kDType>(from), load_values<kDType>(from + kLanes * kSize)};
}

// The nearest values of a dtype. As in `store_values`, a NaN must fit it.
template <DType kDType>
FP8COMM_INLINE Pair nearest(Pair values) {
  if constexpr (kDType == DType::kFloat32) return values;
  if constexpr (kDType == DType::kFloat16) return widen_float16(narrow_to_float16(values));
  const auto round = [](Words bits) {
    return Floats((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000u);
  };
  return {round(Words(values.first)), round(Words(values.second))};
}

template <DType kDType>
FP8COMM_INLINE void store_value(uint8_t* to, float value) {
  if constexpr (kDType == DType::kFloat32) store(to, value);
  if constexpr (kDType == DType::kFloat16) store(to, to_float16(value));
  if constexpr (kDType == DType::kBFloat16) store(to, to_bfloat16(value));
}

template <DType kDType>
FP8COMM_INLINE float nearest(float value) {
  uint8_t stored[sizeof value];
  store_value<kDType>(stored, value);
  return load_value<kDType>(stored);
}

template <DType kDType>
FP8COMM_LOOP void subtract_values(const uint8_t* in, const uint8_t* base, int count, float* out) {
  constexpr int kSize = item_size(kDType);
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Pair a = load_pair<kDType>(in, i), b = load_pair<kDType>(base, i);
    const Pair difference = nearest<kDType>(Pair{a.first - b.first, a.second - b.second});
    store_values<DType::kFloat32>(reinterpret_cast<uint8_t*>(out + i), difference);
  }
  for (; i < count; ++i) {
    const float a = load_value<kDType>(in + i * kSize), b = load_value<kDType>(base + i * kSize);
    out[i] = nearest<kDType>(a - b);
  }
}

void subtract(Values in, const uint8_t* base, int count, float* out) {
  with_dtype(in.dtype, [=](auto dtype) { subtract_values<dtype>(in.bytes, base, count, out); });
}

template <DType kDType>
FP8COMM_LOOP void add_values(const uint8_t* in, int count, uint8_t* base, uint8_t* out) {
  constexpr int kSize = item_size(kDType);
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Pair before = load_pair<kDType>(base, i);
    const Pair sums = {before.first + load_values<kDType>(in + i * kSize),
                       before.second + load_values<kDType>(in + (i + kLanes) * kSize)};
    prefetch(out + i * kSize, 2 * kLanes * kSize, kPatchSize * kSize);
    store_values<kDType>(base + i * kSize, sums);
    store_values<kDType>(out + i * kSize, sums);
  }
  for (; i < count; ++i) {
    const float sum = load_value<kDType>(base + i * kSize) + load_value<kDType>(in + i * kSize);
    store_value<kDType>(base + i * kSize, sum);
    store_value<kDType>(out + i * kSize, sum);
  }
}

void add_to_base(Values in, int count, uint8_t* base, uint8_t* out) {
  with_dtype(in.dtype, [=](auto dtype) { add_values<dtype>(in.bytes, count, base, out); });
}

template <DType kFrom, DType kDType>
FP8COMM_LOOP void sum_squares_of(const uint8_t* in, const uint8_t* snapshot, int count,
                                 float* squares) {
  Pair distances = {}, sizes = {};
  const auto add_squares = [](Pair values, Pair sums) {
    return Pair{multiply_add(values.first, values.first, sums.first),
                multiply_add(values.second, values.second, sums.second)};
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    Pair now = load_pair<kFrom>(in, i);
    if constexpr (kFrom != kDType) {
      now = nearest<kDType>(Pair{fit_nan<kDType>(now.first), fit_nan<kDType>(now.second)});
    }
    const Pair before = load_pair<kDType>(snapshot, i);
    distances = add_squares({now.first - before.first, now.second - before.second}, distances);
    sizes = add_squares(now, sizes);
  }
  const Floats lane_distances = distances.first + distances.second;
  const Floats lane_sizes = sizes.first + sizes.second;
  float distance = 0.0f, size = 0.0f;
  for (int lane = 0; lane < kLanes; ++lane) {
    distance += lane_distances[lane];
    size += lane_sizes[lane];
  }
  for (; i < count; ++i) {
    const float now = nearest<kDType>(load_value<kFrom>(in + i * item_size(kFrom)));
    const float step = now - load_value<kDType>(snapshot + i * item_size(kDType));
    distance += step * step;
    size += now * now;
  }
  squares[0] = distance;
  squares[1] = size;
}

void sum_squares(Values in, Values snapshot, int count, float* squares) {
  with_dtype(snapshot.dtype, [=](auto dtype) {
    constexpr DType kDType = dtype;
    const auto loop = in.dtype == kDType ? sum_squares_of<kDType, kDType>
                                         : sum_squares_of<DType::kFloat32, kDType>;
    loop(in.bytes, snapshot.bytes, count, squares);
  });
}

}  // namespace
}  // namespace fp8comm::cpu
