// What the kernels on a snapshot work on. fp8comm/kernels/snapshots.py defines them.
#pragma once

#include "codec/floats.h"

namespace fp8comm {

// Sum the squares of a dense matrix, and of its distance from its snapshot, in pieces of rows.
struct RowComparison {
  const uint8_t* values;
  DType values_dtype;  // float32, or the snapshot's.
  const uint8_t* snapshot;
  DType dtype;
  int64_t rows, cols;
  int piece_cols;
  float* squares;  // Two for each piece.

  struct Piece {
    const uint8_t* values;
    const uint8_t* snapshot;
    int count;
  };

  FP8COMM_INLINE int64_t across() const { return (cols + piece_cols - 1) / piece_cols; }
  FP8COMM_INLINE int64_t pieces() const { return rows * across(); }

  FP8COMM_INLINE Piece piece(int64_t index) const {
    const int64_t row = index / across(), col = (index - row * across()) * piece_cols;
    const int64_t first = row * cols + col;
    return {values + first * item_size(values_dtype), snapshot + first * item_size(dtype),
            cols - col < piece_cols ? static_cast<int>(cols - col) : piece_cols};
  }
};

// Make the snapshot equal to the rounded values, and set `changed` to 1 if it was not.
struct SnapshotUpdate {
  const uint8_t* values;
  DType values_dtype;  // float32, or the snapshot's.
  uint8_t* snapshot;
  DType dtype;
  int64_t nbytes;  // The snapshot's.
  uint8_t* changed;
};

}  // namespace fp8comm
