// The loop that pads rows, and takes their padding off again.
#pragma once

#ifdef __SSSE3__
#include <tmmintrin.h>
#endif

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

constexpr int kChunkBytes = 16;
using Chunk = uint8_t __attribute__((vector_size(kChunkBytes)));
// From here on, memcpy is worth its call.
constexpr int kLongRowBytes = 128;

void repitch(const uint8_t* from, int64_t from_pitch, int64_t rows, uint8_t* to, int64_t to_pitch) {
  const int64_t width = min(from_pitch, to_pitch);
  const uint8_t* const end = from + rows * from_pitch;
  // Whole chunks reach into the next rows, which are written later. The last rows have none.
  const int64_t reach = (to_pitch + kChunkBytes - 1) & -kChunkBytes;
  const uint8_t* const last = end - min(rows, (reach + width - 1) / width) * from_pitch;

#ifdef __SSSE3__
  // One shuffle moves all the rows that fit in a chunk. An index with its sign set selects zero.
  if (const int64_t rows_per_chunk = kChunkBytes / max(from_pitch, to_pitch)) {
    Chunk order = Chunk{} + 0x80;
    for (int row = 0; row < rows_per_chunk; ++row) {
      for (int i = 0; i < width; ++i) order[row * to_pitch + i] = row * from_pitch + i;
    }
#pragma GCC unroll 4
    for (; from < last; from += rows_per_chunk * from_pitch, to += rows_per_chunk * to_pitch) {
      store(to, _mm_shuffle_epi8(load<__m128i>(from), __m128i(order)));
    }
  }
#endif
  if (from < last && to_pitch <= kLongRowBytes) {
    uint8_t keep[kLongRowBytes] = {};
    memset(keep, 0xFF, width);
    for (; from < last; from += from_pitch, to += to_pitch) {
      for (int64_t i = 0; i < to_pitch; i += kChunkBytes) {
        store(to + i, load<Chunk>(from + i) & load<Chunk>(keep + i));
      }
    }
  }
  for (; from < end; from += from_pitch, to += to_pitch) {
    memcpy(to, from, width);
    if (width < to_pitch) memset(to + width, 0, to_pitch - width);
  }
}

}  // namespace
}  // namespace fp8comm::cpu
