// The loop that transposes a tile, which lies in the cache.
#pragma once

#include <utility>

#include "cpu/loop_tools.h"

namespace fp8comm::cpu {
namespace {

// Interleaves the low or high halves of each 16 bytes, which is one instruction everywhere.
template <int kSize, bool kHigh, size_t... kByte>
FP8COMM_INLINE Bytes interleave(Bytes a, Bytes b, std::index_sequence<kByte...>) {
  return FP8COMM_SHUFFLE(a, b,
                         (kByte / 16 * 16 + kHigh * 8 + kByte % 16 / (2 * kSize) * kSize +
                          kByte % kSize + kByte / kSize % 2 * kVectorBytes)...);
}

// Each 16 bytes of the vectors form a square, and each square is transposed.
template <int kSize>
FP8COMM_INLINE void transpose_squares(Bytes (&rows)[16 / kSize]) {
  constexpr int kSide = 16 / kSize;
  constexpr auto kBytes = std::make_index_sequence<kVectorBytes>();
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    Bytes next[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<kSize, false>(rows[i], rows[i + kSide / 2], kBytes);
      next[2 * i + 1] = interleave<kSize, true>(rows[i], rows[i + kSide / 2], kBytes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = next[i];
  }
}

// `row(i, at)` gives a vector of row i, from byte `at` on.
template <int kSize, typename Row>
FP8COMM_INLINE void transpose_rows(Row row, int rows, int row_bytes, uint8_t* to, int64_t pitch) {
  constexpr int kSide = 16 / kSize;
  for (int first = 0; first < rows; first += kSide) {
    for (int at = 0; at < row_bytes; at += kVectorBytes) {
      Bytes squares[kSide];
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) squares[i] = row(first + i, at);
      transpose_squares<kSize>(squares);
      uint8_t* const corner = to + at / kSize * pitch + first * kSize;
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        using Halves = uint64_t __attribute__((vector_size(kVectorBytes)));
        using Square = uint64_t __attribute__((vector_size(16)));
        const Halves halves = Halves(squares[i]);
#pragma GCC unroll 4
        for (int square = 0; square < kVectorBytes / 16; ++square) {
          const Square part = {halves[2 * square], halves[2 * square + 1]};
          store(corner + (square * kSide + i) * pitch, part);
        }
      }
    }
  }
}

void transpose(int bits, const uint8_t* from, int64_t from_pitch, int rows, int row_bytes,
               uint8_t* to, int64_t to_pitch) {
  const auto row = [=](int i, int at) { return load<Bytes>(from + i * from_pitch + at); };
  if (bits != 4) {
    return with_constant<2, 1, 4>(
        bits / 8, [=](auto size) { transpose_rows<size>(row, rows, row_bytes, to, to_pitch); });
  }
  // Two rows' nibbles make the bytes of an even column, and those of an odd one.
  const auto even = [=](int i, int at) { return (row(2 * i, at) & 15) | row(2 * i + 1, at) << 4; };
  const auto odd = [=](int i, int at) { return row(2 * i, at) >> 4 | (row(2 * i + 1, at) & 0xF0); };
  transpose_rows<1>(even, rows / 2, row_bytes, to, 2 * to_pitch);
  transpose_rows<1>(odd, rows / 2, row_bytes, to + to_pitch, 2 * to_pitch);
}

}  // namespace
}  // namespace fp8comm::cpu
