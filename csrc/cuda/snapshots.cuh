// The kernels on a snapshot.
#pragma once

#include <cstring>
#include <type_traits>

#include "codec/snapshots.h"
#include "cuda/values.cuh"

namespace fp8comm::cuda {

constexpr int kSnapshotThreads = 128;
constexpr int kUpdatedBytes = 4 * kVector * kSnapshotThreads;  // By each thread block.

// Adjacent elements that one instruction loads.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Elements {
  T values[kCount];
};

// This lane's share of a piece's two sums.
template <typename From, typename To, int kWidth>
FP8COMM_DEVICE float2 lane_squares(const RowComparison::Piece& piece) {
  const auto* const values = reinterpret_cast<const Elements<From, kWidth>*>(piece.values);
  const auto* const snapshot = reinterpret_cast<const Elements<To, kWidth>*>(piece.snapshot);
  float2 sums = {0.0f, 0.0f};
#pragma unroll 4
  for (int at = lane(); at < piece.count / kWidth; at += kLanes) {
    const Elements<From, kWidth> now = values[at];
    const Elements<To, kWidth> before = snapshot[at];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = static_cast<float>(static_cast<To>(now.values[i]));
      const float step = value - static_cast<float>(before.values[i]);
      sums = {fmaf(step, step, sums.x), fmaf(value, value, sums.y)};
    }
  }
  return sums;
}

template <typename From, typename To>
FP8COMM_DEVICE float2 squares_in_any_alignment(const RowComparison::Piece& piece) {
  constexpr int kWidth = kVector / sizeof(From);
  const bool is_aligned = reinterpret_cast<uintptr_t>(piece.values) % kVector == 0 &&
                          reinterpret_cast<uintptr_t>(piece.snapshot) % (kWidth * sizeof(To)) == 0;
  return is_aligned && piece.count % kWidth == 0 ? lane_squares<From, To, kWidth>(piece)
                                                 : lane_squares<From, To, 1>(piece);
}

// A warp takes a piece.
__global__ void compare_rows_kernel(const __grid_constant__ RowComparison job) {
  const int64_t index = int64_t{blockIdx.x} * (kSnapshotThreads / kLanes) + warp();
  if (index >= job.pieces()) return;
  const RowComparison::Piece piece = job.piece(index);
  const bool rounds = job.values_dtype != job.dtype;
  float2 sums;
  if (job.dtype == DType::kFloat32) {
    sums = squares_in_any_alignment<float, float>(piece);
  } else if (job.dtype == DType::kFloat16) {
    sums = rounds ? squares_in_any_alignment<float, __half>(piece)
                  : squares_in_any_alignment<__half, __half>(piece);
  } else {
    sums = rounds ? squares_in_any_alignment<float, __nv_bfloat16>(piece)
                  : squares_in_any_alignment<__nv_bfloat16, __nv_bfloat16>(piece);
  }
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    sums.x += __shfl_xor_sync(kAllLanes, sums.x, bit);
    sums.y += __shfl_xor_sync(kAllLanes, sums.y, bit);
  }
  if (lane() < 2) job.squares[2 * index + lane()] = lane() == 0 ? sums.x : sums.y;
}

FP8COMM_DEVICE bool differ(uint16_t a, uint16_t b) { return a != b; }
FP8COMM_DEVICE bool differ(uint4 a, uint4 b) {
  return ((a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w)) != 0;
}

// What belongs at this offset of the snapshot. `To` is void where no rounding is needed.
template <typename Word, typename To>
FP8COMM_DEVICE Word word_at(const uint8_t* values, int64_t offset) {
  if constexpr (std::is_void_v<To>) {
    return *reinterpret_cast<const Word*>(values + offset);
  } else {
    constexpr int kCount = sizeof(Word) / sizeof(To), kWidth = kCount < 4 ? kCount : 4;
    const auto* const floats =
        reinterpret_cast<const Elements<float, kWidth>*>(values + 2 * offset);
    To rounded[kCount];
#pragma unroll
    for (int part = 0; part < kCount / kWidth; ++part) {
      const Elements<float, kWidth> loaded = floats[part];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) rounded[part * kWidth + i] = To(loaded.values[i]);
    }
    Word word;
    memcpy(&word, rounded, sizeof word);
    return word;
  }
}

// Returns whether any of this thread's words has changed.
template <typename Word, typename To>
FP8COMM_DEVICE bool update_words(const SnapshotUpdate& job) {
  constexpr int kStride = kSnapshotThreads * sizeof(Word);
  const int64_t first = int64_t{blockIdx.x} * kUpdatedBytes + threadIdx.x * sizeof(Word);
  bool has_changed = false;
#pragma unroll 4
  for (int at = 0; at < kUpdatedBytes && first + at < job.nbytes; at += kStride) {
    const Word now = word_at<Word, To>(job.values, first + at);
    Word& kept = *reinterpret_cast<Word*>(job.snapshot + first + at);
    has_changed |= differ(now, kept);
    kept = now;
  }
  return has_changed;
}

template <typename To>
FP8COMM_DEVICE bool update_in_any_alignment(const SnapshotUpdate& job) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(job.values) |
                         reinterpret_cast<uintptr_t>(job.snapshot) | job.nbytes;
  return bits % kVector == 0 ? update_words<uint4, To>(job) : update_words<uint16_t, To>(job);
}

__global__ void update_snapshot_kernel(const __grid_constant__ SnapshotUpdate job) {
  const bool has_changed = job.values_dtype == job.dtype ? update_in_any_alignment<void>(job)
                           : job.dtype == DType::kFloat16
                               ? update_in_any_alignment<__half>(job)
                               : update_in_any_alignment<__nv_bfloat16>(job);
  // Looking first keeps the warps from queueing at one address.
  if (__any_sync(kAllLanes, has_changed) && lane() == 0 && *job.changed == 0) *job.changed = 1;
}

}  // namespace fp8comm::cuda
