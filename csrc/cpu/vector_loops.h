// The one source of every instruction set's Loops. The plain loops are the compiler's to vectorise.
#pragma once

#include "cpu/change_loops.h"
#include "cpu/column_loops.h"
#include "cpu/decode_loops.h"
#include "cpu/difference_loops.h"
#include "cpu/encode_loops.h"
#include "cpu/rotated_loops.h"
#include "cpu/row_loops.h"
#include "cpu/transposing_loops.h"

namespace fp8comm::cpu {
namespace {

template <typename Visit>
FP8COMM_INLINE void for_each_value(Values in, int count, Visit visit) {
  with_dtype(in.dtype, [=](auto dtype) {
    constexpr int kSize = item_size(dtype);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch(in.bytes + i * kSize, 1, kPatchSize * kSize);
      visit(i, load_values<dtype>(in.bytes + i * kSize));
    }
    for (; i < count; ++i) visit(i, load_value<dtype>(in.bytes + i * kSize));
  });
}

void widen(Values in, int count, float* out) {
  for_each_value(in, count, [=](int64_t i, auto value) { store(out + i, value); });
}

void accumulate(Values in, int count, float weight, float* sum) {
  for_each_value(in, count, [=](int64_t i, auto value) {
    store(sum + i, load<decltype(value)>(sum + i) + value * weight);
  });
}

void narrow(const float* in, int count, DType out_dtype, uint8_t* out) {
  with_dtype(out_dtype, [=](auto dtype) {
    constexpr int kSize = item_size(dtype);
    const auto get = [=](const float* from) { return fit_nan<dtype>(load<Floats>(from)); };
    int64_t i = 0;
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

void keep_loss(const float* values, int count, DType dtype, float* decoded) {
  const uint32_t overflow = dtype == DType::kBFloat16  ? 0x7F7F8000u
                            : dtype == DType::kFloat16 ? to_bits(65520.0f)
                                                       : kInfBits;
  for (int i = 0; i < count; ++i) {
    const float lost = values[i] - decoded[i];
    decoded[i] = magnitude_bits(lost) < overflow ? lost : 0.0f;
  }
}

constexpr Loops kLoops = {
    widen,          accumulate,   narrow,         zero_nonfinite,    clamp_finite, keep_loss,
    subtract,       add_to_base,  sum_squares,    roll_dice,         repitch,      raise,
    choose_scales,  read_scales,  find_largest,   measure,           snap,         encode,
    decode,         add_up,       encode_rotated, decode_rotated,    transpose,    measure_columns,
    encode_columns, find_unequal, checksum,       checksum_replaced, sum_changes};

}  // namespace
}  // namespace fp8comm::cpu
