// A chunk's values as float32 in registers, from and to a stage of any float dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/staging.cuh"

namespace fp8comm::cuda {

// Indexed only in unrolled loops, so that it stays in registers.
using Values = float[kChunk];

struct Staged {
  Stage stage;
  DType dtype;
};

template <typename To, typename From>
FP8COMM_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

FP8COMM_DEVICE float2 from_float16_pair(uint32_t pair) {
  return __half22float2(bit_cast<__half2>(pair));
}

// A part of this lane's chunk of `kBytes` in a step.
template <typename Word, int kBytes>
FP8COMM_DEVICE Word& chunk_part(Stage stage, int step, int at) {
  if (kBytes < kVector) return stage.word<Word>(slot_at(step) * kBytes);
  // The swizzle repeats with each step, so one address in a register serves them all.
  return (stage + step * kLanes * kBytes).unswizzled<Word>(swizzle(lane() * kBytes) ^ at);
}

// In place of a step: one of the four adjacent chunks of a lane that works on a whole block.
struct Quarter {
  int index;
};

template <typename Word, int kBytes>
FP8COMM_DEVICE Word& chunk_part(Stage stage, Quarter quarter, int at) {
  // The swizzle is linear, so only the lane's part of it takes instructions.
  const int within = quarter.index * kBytes + at;
  return stage.unswizzled<Word>(swizzle(lane() * kSteps * kBytes) ^ swizzle(within));
}

template <typename Step, int kWords>
FP8COMM_DEVICE void read_words(Stage stage, Step step, uint32_t (&words)[kWords]) {
  if constexpr (kWords == 2) {
    const uint2 pair = chunk_part<uint2, sizeof words>(stage, step, 0);
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 four = chunk_part<uint4, sizeof words>(stage, step, 4 * i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
}

template <typename Step, int kWords>
FP8COMM_DEVICE void write_words(Stage stage, Step step, const uint32_t (&words)[kWords]) {
  if constexpr (kWords == 2) {
    chunk_part<uint2, sizeof words>(stage, step, 0) = {words[0], words[1]};
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      store_shared(chunk_part<uint4, sizeof words>(stage, step, 4 * i),
                   {words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
}

// A chunk as it lies in memory.
template <DType kDType>
using Words = uint32_t[kChunk * item_size(kDType) / sizeof(uint32_t)];

template <DType kDType>
FP8COMM_DEVICE void widen(const Words<kDType>& words, Values& values) {
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    if constexpr (kDType == DType::kFloat32) {
      values[i] = from_bits(words[i]), values[i + 1] = from_bits(words[i + 1]);
    } else if constexpr (kDType == DType::kBFloat16) {
      values[i] = from_bits(words[i / 2] << 16);
      values[i + 1] = from_bits(words[i / 2] & 0xFFFF0000u);
    } else {
      const float2 pair = from_float16_pair(words[i / 2]);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }
}

template <typename Step>
FP8COMM_DEVICE void read_values(Staged from, Step step, Values& values) {
  if (from.dtype == DType::kFloat32) {
    Words<DType::kFloat32> words;
    read_words(from.stage, step, words);
    return widen<DType::kFloat32>(words, values);
  }
  Words<DType::kBFloat16> pairs;
  read_words(from.stage, step, pairs);
  if (from.dtype == DType::kBFloat16) {
    widen<DType::kBFloat16>(pairs, values);
  } else {
    widen<DType::kFloat16>(pairs, values);
  }
}

template <typename Step>
FP8COMM_DEVICE void write_values(Staged to, Step step, const Values& values) {
  if (to.dtype == DType::kFloat32) {
    uint32_t words[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) words[i] = to_bits(values[i]);
    write_words(to.stage, step, words);
    return;
  }
  uint32_t pairs[kChunk / 2];
  if (to.dtype == DType::kBFloat16) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      pairs[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    }
    write_words(to.stage, step, pairs);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      pairs[i] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
    }
    write_words(to.stage, step, pairs);
  }
}

template <typename Change>
FP8COMM_DEVICE void change_each(Values& values, Change change) {
#pragma unroll
  for (float& value : values) value = change(value);
}

// Rewrites the first `steps` of a stage into another. The two are one only if their dtypes are.
template <typename Change>
FP8COMM_DEVICE void rewrite(Staged from, Staged to, int steps, Change change) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Values values;
    read_values(from, step, values);
    change(values);
    write_values(to, step, values);
  }
}

struct Survey {
  float amax;
  uint32_t nonfinite;  // A bit for each element.
};

// Finds the largest finite magnitude, and sets what is not finite to +0.
FP8COMM_DEVICE Survey make_finite(Values& values) {
  float even = fabsf(values[0]), odd = fabsf(values[1]);
#pragma unroll
  for (int i = 2; i < kChunk; i += 2) {
    even = max_or_nan(even, fabsf(values[i]));
    odd = max_or_nan(odd, fabsf(values[i + 1]));
  }
  Survey survey = {max_or_nan(even, odd), 0};
  if (survey.amax <= kFloatMax) return survey;

  survey.amax = 0.0f;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (!is_finite(values[i])) survey.nonfinite |= 1u << i, values[i] = 0.0f;
    survey.amax = fmaxf(survey.amax, fabsf(values[i]));
  }
  return survey;
}

// This lane's chunks in a range of steps, together.
FP8COMM_DEVICE Survey survey_steps(Staged from, int first, int end, Survey all = {}) {
#pragma unroll 1
  for (int step = first; step < end; ++step) {
    Values values;
    read_values(from, step, values);
    const Survey one = make_finite(values);
    all = {fmaxf(all.amax, one.amax), all.nonfinite | one.nonfinite};
  }
  return all;
}

}  // namespace fp8comm::cuda
