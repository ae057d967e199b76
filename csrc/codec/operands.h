// What the kernels for a matmul's operands work on. fp8comm/kernels/operands.py defines them.
#pragma once

#include "codec/rotated.h"
#include "codec/scales.h"

namespace fp8comm {

// Quantize the transpose of a dense `rows` × `cols` matrix, in blocks of one of its rows.
struct ColumnPack {
  Codec codec;
  const uint8_t* plain;
  int64_t rows, cols;
  uint8_t* data;
  uint8_t* scales;
  const uint8_t* amax;  // Of the tensor, for NVFP4.
  const uint64_t* key;  // May be null.

  FP8COMM_INLINE int64_t block() const {
    return codec.block_cols == kWhole ? rows : codec.block_cols;
  }
  FP8COMM_INLINE int scale_size() const { return scale_bytes(codec.rule); }
  // Of the first `count` values of a column.
  FP8COMM_INLINE int64_t code_bytes(int64_t count) const {
    if (codec.rule == Rule::kHadamard) count = (count + kRotatedBlock - 1) & -kRotatedBlock;
    return (count * code_bits(codec.element) + 7) / 8;
  }
  FP8COMM_INLINE int64_t blocks(int64_t count) const { return (count + block() - 1) / block(); }
};

// Transpose a dense matrix of elements of 4, 8, 16 or 32 bits. Each row starts a new byte.
struct Transposition {
  const uint8_t* from;
  uint8_t* to;
  int64_t rows, cols;
  int bits;

  FP8COMM_INLINE int64_t bytes(int64_t count) const { return (count * bits + 7) / 8; }
};

// Lay out `rows` × `cols` one-byte scales in tiles of 128 × 4, filled up with zeros. Each row of
// `from` stands for `repeat` of those.
struct Swizzle {
  const uint8_t* from;
  uint8_t* to;  // Aligned to 4 bytes.
  int64_t rows, cols;
  int repeat;

  FP8COMM_INLINE int64_t across() const { return (cols + 3) / 4; }
  FP8COMM_INLINE int64_t tiles() const { return (rows + 127) / 128 * across(); }

  // Word `index` of a tile: the four scales of one row.
  FP8COMM_INLINE uint32_t word(int64_t first_row, int64_t first_col, int index) const {
    const int64_t row = first_row + index % 4 * 32 + index / 4;
    if (row >= rows) return 0;
    const uint8_t* scales = from + (repeat == 1 ? row : row / repeat) * cols + first_col;
    uint32_t four = 0;
    for (int i = 0; i < 4; ++i) four |= first_col + i < cols ? uint32_t{scales[i]} << 8 * i : 0;
    return four;
  }
};

}  // namespace fp8comm
