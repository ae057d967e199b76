// Transposes a matrix through the cache, strip by strip.
#pragma once

#include <cstring>
#include <memory>

#include "codec/operands.h"
#include "cpu/matrix.h"

namespace fp8comm::cpu {

constexpr int kLineBytes = 64;
static_assert(kLineBytes == kStep);

using Scratch = std::unique_ptr<uint8_t[]>;

inline Scratch scratch(int64_t bytes) { return Scratch(new uint8_t[bytes]); }

// Some bytes of each of some rows.
template <typename Byte>
struct Rect {
  Byte* first;
  int64_t pitch, rows, bytes;

  Rect part(int64_t begin, int64_t count) const {
    return {first + begin * pitch, pitch, std::clamp<int64_t>(rows - begin, 0, count), bytes};
  }

  // Each row lies in another page, where the processor's own prefetcher does not follow.
  void prefetch() const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < bytes; at += kLineBytes) {
        __builtin_prefetch(first + row * pitch + at, 0, 2);
      }
    }
  }
};

inline void copy(const uint8_t* from, int64_t from_pitch, const Rect<uint8_t>& to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    memcpy(to.first + row * to.pitch, from + row * from_pitch, to.bytes);
  }
}

// Calls `visit(strip, turned, pitch)` for each strip of some tiles, one cache line wide. `turned`
// has its transpose. While one tile is worked on, the next is fetched.
template <typename Visit>
void for_each_turned_strip(const Loops& loops, const Transposition& matrix, const Tiling& tiles,
                           int64_t begin, int64_t end, Visit visit) {
  const int64_t strip_cols = kLineBytes * 8 / matrix.bits, height = round_up(tiles[0].rows, kStep);
  // An odd number of lines, or a column's would all fall into one set of the cache.
  const int64_t pitch = round_up(matrix.bytes(tiles[0].cols), kLineBytes) | kLineBytes;
  const Scratch memory = scratch((2 * pitch + kLineBytes) * height);
  uint8_t *current = memory.get(), *next = current + pitch * height;
  uint8_t* const turned = next + pitch * height;
  const auto source = [&](int64_t index) -> Rect<const uint8_t> {
    if (index == end) return {matrix.from, 0, 0, 0};
    const Region tile = tiles[index];
    const int64_t from_pitch = matrix.bytes(matrix.cols);
    return {matrix.from + tile.row * from_pitch + matrix.bytes(tile.col), from_pitch, tile.rows,
            matrix.bytes(tile.cols)};
  };
  const auto fetch = [&](const Rect<const uint8_t>& from, uint8_t* to) {
    copy(from.first, from.pitch, {to, pitch, from.rows, from.bytes});
  };
  fetch(source(begin), current);
  for (int64_t index = begin; index < end; ++index, std::swap(current, next)) {
    const Region tile = tiles[index];
    const Rect<const uint8_t> coming = source(index + 1);
    const int64_t rows = round_up(tile.rows, kStep), strips = ceil_div(tile.cols, strip_cols);
    const int64_t share = ceil_div(coming.rows, strips);
    memset(current + tile.rows * pitch, 0, (rows - tile.rows) * pitch);
    for (int64_t i = 0; i < strips; ++i) {
      const Rect<const uint8_t> part = coming.part(i * share, share);
      part.prefetch();
      loops.transpose(matrix.bits, current + i * kLineBytes, pitch, rows, kLineBytes, turned,
                      matrix.bytes(rows));
      const int64_t col = i * strip_cols;
      visit(Region{tile.row, tile.col + col, tile.rows, std::min(strip_cols, tile.cols - col)},
            turned, matrix.bytes(rows));
      fetch(part, next + i * share * pitch);
    }
  }
}

}  // namespace fp8comm::cpu
