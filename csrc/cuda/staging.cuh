// Moves rectangles of bytes between global memory and a warp's *stage* in shared memory.
//
// This is the only code that knows of alignment and ragged edges. Adjacent lanes always touch
// adjacent words, and the arithmetic sees whole, aligned, zero-padded chunks.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/warp.cuh"

namespace fp8comm::cuda {

constexpr int kVector = sizeof(uint4);
constexpr int kRound = kLanes * kVector;  // What a warp moves with one instruction.

// Permutes vectors so that lanes reading chunks of 32 or 64 bytes meet in no bank.
FP8COMM_DEVICE int swizzle(int at) { return at ^ ((at >> 3) & 0x30); }

// A place in shared memory. Given pointers, the compiler loses track of their address space.
struct Stage {
  int offset;

  FP8COMM_DEVICE Stage operator+(int bytes) const { return {offset + bytes}; }

  template <typename Word>
  FP8COMM_DEVICE Word& unswizzled(int at) const {
    extern __shared__ __align__(128) uint8_t dynamic_shared[];
    return *reinterpret_cast<Word*>(dynamic_shared + (offset + at));
  }

  template <typename Word>
  FP8COMM_DEVICE Word& word(int at) const {
    return unswizzled<Word>(swizzle(at));
  }
};

// Rows that come in runs: row r lies (r + phase) / length gaps further on.
struct Runs {
  int64_t gap = 0;
  uint32_t length = 1;
  uint32_t phase = 0;
};

struct Rect {
  uint8_t* start;
  int64_t stride;
  int rows;
  int width;      // In bytes.
  int log_pitch;  // Of a row in the stage.
  int size;       // Of the stage.
  Runs runs;

  FP8COMM_DEVICE int64_t row_offset(uint32_t row) const {
    return row * stride + (runs.gap == 0 ? 0 : (row + runs.phase) / runs.length * runs.gap);
  }
  FP8COMM_DEVICE int column(int at) const { return at & ((1 << log_pitch) - 1); }
  FP8COMM_DEVICE bool holds(int at) const { return at >> log_pitch < rows && column(at) < width; }

  template <typename Word>
  FP8COMM_DEVICE Word* find(int at) const {
    return reinterpret_cast<Word*>(start + row_offset(at >> log_pitch) + column(at));
  }

  template <typename Word>
  FP8COMM_DEVICE bool is_made_of() const {
    const int64_t steps = rows == 1 ? 0 : stride | runs.gap;
    return (reinterpret_cast<uintptr_t>(start) | width | steps) % sizeof(Word) == 0;
  }

  // Whether the stage has no padding, and its rows lie evenly in global memory.
  FP8COMM_DEVICE bool is_even() const {
    return rows * width == size && (rows == 1 || runs.gap == 0) && is_made_of<uint4>();
  }
  FP8COMM_DEVICE bool is_dense() const { return rows == 1 || stride == width; }
};

template <typename Word>
FP8COMM_DEVICE void request_words(const Rect& rect, Stage stage) {
#pragma unroll 1
  for (int at = lane() * sizeof(Word); at < rect.size; at += kLanes * sizeof(Word)) {
    if (rect.holds(at)) {
      __pipeline_memcpy_async(&stage.word<Word>(at), rect.find<Word>(at), sizeof(Word));
    } else {
      stage.word<Word>(at) = Word{};
    }
  }
}

// Words of under 4 bytes cannot be copied asynchronously, so several loads go before their stores.
template <typename Word>
FP8COMM_DEVICE void load_words(const Rect& rect, Stage stage) {
  constexpr int kBatch = 4;
  constexpr int kStride = kLanes * sizeof(Word);
#pragma unroll 1
  for (int first = lane() * sizeof(Word); first < rect.size; first += kBatch * kStride) {
    Word words[kBatch];
#pragma unroll
    for (int i = 0, at = first; i < kBatch; ++i, at += kStride) {
      words[i] = rect.holds(at) ? *rect.find<Word>(at) : Word{};
    }
#pragma unroll
    for (int i = 0, at = first; i < kBatch; ++i, at += kStride) {
      if (at < rect.size) stage.word<Word>(at) = words[i];
    }
  }
}

template <typename Word>
FP8COMM_DEVICE void store_words(const Rect& rect, Stage stage) {
#pragma unroll 1
  for (int at = lane() * sizeof(Word); at < rect.size; at += kLanes * sizeof(Word)) {
    if (rect.holds(at)) *rect.find<Word>(at) = stage.word<Word>(at);
  }
}

// Calls `move(staged, global)` for this lane's vector of each round. They are `advance` apart.
template <typename Move>
FP8COMM_DEVICE void for_each_round(int size, Stage stage, uint8_t* global, int64_t advance,
                                   Move move) {
  // The swizzle repeats with each round.
  uint4* staged = &stage.word<uint4>(lane() * kVector);
  int left = size / kVector - lane();
#pragma unroll 1
  for (; left > 0; left -= 4 * kLanes, staged += 4 * kLanes, global += 4 * advance) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i * kLanes >= left) continue;
      move(staged + i * kLanes, reinterpret_cast<uint4*>(global + i * advance));
    }
  }
}

// Moves the usual rectangles, whose addresses need no arithmetic. Returns false for any other.
template <typename Move>
FP8COMM_DEVICE bool move_if_even(const Rect& rect, Stage stage, Move move) {
  const int at = lane() * kVector;
  if (!rect.is_even()) return false;
  if (rect.is_dense()) {
    for_each_round(rect.size, stage, rect.start + at, kRound, move);
    return true;
  }
  if (rect.width > kRound) return false;
  uint8_t* const first = rect.start + (at >> rect.log_pitch) * rect.stride + rect.column(at);
  for_each_round(rect.size, stage, first, (kRound >> rect.log_pitch) * rect.stride, move);
  return true;
}

// Starts to fill the stage. No register is held meanwhile, so a whole patch is in flight at once.
FP8COMM_DEVICE void request(const Rect& rect, Stage stage) {
  const auto copy = [](uint4* staged, uint4* global) {
    __pipeline_memcpy_async(staged, global, kVector);
  };
  if (move_if_even(rect, stage, copy)) return;
  if (rect.is_made_of<uint4>()) {
    request_words<uint4>(rect, stage);
  } else if (rect.is_made_of<uint32_t>()) {
    request_words<uint32_t>(rect, stage);
  } else if (rect.is_made_of<uint16_t>()) {
    load_words<uint16_t>(rect, stage);
  } else {
    load_words<uint8_t>(rect, stage);
  }
}

// Ends a batch of requests, and waits for all batches but the latest `kPending`.
template <int kPending = 0>
FP8COMM_DEVICE void await_requests() {
  __pipeline_commit();
  __pipeline_wait_prior(kPending);
  __syncwarp();
}

// Writes the stage out, once every lane has finished its part of it.
FP8COMM_DEVICE void flush(const Rect& rect, Stage stage) {
  __syncwarp();
  if (move_if_even(rect, stage, [](uint4* staged, uint4* global) { *global = *staged; })) return;
  if (rect.is_made_of<uint4>()) {
    store_words<uint4>(rect, stage);
  } else if (rect.is_made_of<uint32_t>()) {
    store_words<uint32_t>(rect, stage);
  } else if (rect.is_made_of<uint16_t>()) {
    store_words<uint16_t>(rect, stage);
  } else {
    store_words<uint8_t>(rect, stage);
  }
}

}  // namespace fp8comm::cuda
