// Moves rectangles of bytes between global memory and a warp's *stage* in shared memory.
//
// This is the only code that knows of alignment and ragged edges. Adjacent lanes always touch
// adjacent words, and the arithmetic sees whole, aligned, zero-padded chunks.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/warp.cuh"

namespace fp8comm::cuda {

constexpr int kVector = sizeof(uint4);

// Permutes vectors so that lanes reading chunks of 32 or 64 bytes meet in no bank.
FP8COMM_DEVICE int swizzle(int at) { return at ^ ((at >> 3) & 0x30); }

template <typename Word>
FP8COMM_DEVICE Word& word_at(uint8_t* stage, int at) {
  return *reinterpret_cast<Word*>(stage + swizzle(at));
}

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

  // Whether global memory holds just what the stage does.
  FP8COMM_DEVICE bool is_dense() const {
    return rows * width == size && (rows == 1 || (stride == width && runs.gap == 0));
  }
};

template <typename Word>
FP8COMM_DEVICE void request_words(const Rect& rect, uint8_t* stage) {
#pragma unroll 1
  for (int at = lane() * sizeof(Word); at < rect.size; at += kLanes * sizeof(Word)) {
    if (rect.holds(at)) {
      __pipeline_memcpy_async(&word_at<Word>(stage, at), rect.find<Word>(at), sizeof(Word));
    } else {
      word_at<Word>(stage, at) = Word{};
    }
  }
}

// Words of under 4 bytes cannot be copied asynchronously, so several loads go before their stores.
template <typename Word>
FP8COMM_DEVICE void load_words(const Rect& rect, uint8_t* stage) {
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
      if (at < rect.size) word_at<Word>(stage, at) = words[i];
    }
  }
}

template <typename Word>
FP8COMM_DEVICE void store_words(const Rect& rect, uint8_t* stage) {
#pragma unroll 1
  for (int at = lane() * sizeof(Word); at < rect.size; at += kLanes * sizeof(Word)) {
    if (rect.holds(at)) *rect.find<Word>(at) = word_at<Word>(stage, at);
  }
}

// Calls `move(staged, global)` for each of this lane's vectors of a dense rectangle.
template <typename Move>
FP8COMM_DEVICE void for_each_vector(const Rect& rect, uint8_t* stage, Move move) {
  // The swizzle repeats with each round of the warp.
  uint4* staged = &word_at<uint4>(stage, lane() * kVector);
  uint4* global = reinterpret_cast<uint4*>(rect.start) + lane();
  int left = rect.size / kVector - lane();
#pragma unroll 1
  for (; left > 0; left -= 4 * kLanes, staged += 4 * kLanes, global += 4 * kLanes) {
#pragma unroll
    for (int i = 0; i < 4 * kLanes; i += kLanes) {
      if (i < left) move(staged + i, global + i);
    }
  }
}

// Starts to fill the stage. No register is held meanwhile, so a whole patch is in flight at once.
FP8COMM_DEVICE void request(const Rect& rect, uint8_t* stage) {
  if (rect.is_made_of<uint4>() && rect.is_dense()) {
    for_each_vector(rect, stage, [](uint4* staged, uint4* global) {
      __pipeline_memcpy_async(staged, global, kVector);
    });
  } else if (rect.is_made_of<uint4>()) {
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
FP8COMM_DEVICE void flush(const Rect& rect, uint8_t* stage) {
  __syncwarp();
  if (rect.is_made_of<uint4>() && rect.is_dense()) {
    for_each_vector(rect, stage, [](uint4* staged, uint4* global) { *global = *staged; });
  } else if (rect.is_made_of<uint4>()) {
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
