// The codecs that both backends implement. `check_is_implemented` in formats.py is its twin.
#pragma once

#include <stdexcept>
#include <string>

#include "codec/launch.h"

namespace fp8comm {

inline bool is_implemented(const Codec& codec) {
  const int rows = codec.block_rows, cols = codec.block_cols;
  const auto is_power_of_two = [](int value, int least) {
    return value >= least && value <= 128 && (value & (value - 1)) == 0;
  };
  const bool any_blocks = is_power_of_two(rows, 1) && is_power_of_two(cols, 16);
  const bool blocks = any_blocks && rows * cols <= 2048;  // What one GPU warp holds.
  const bool by_row = rows == 1 && cols == kWhole;
  const bool by_tensor = rows == kWhole && cols == kWhole;
  const bool rotated = codec.rule == Rule::kHadamard && rows == 1 && cols == 64;
  switch (codec.element) {
    case Element::kE4M3:
    case Element::kE5M2:
      if (codec.rule == Rule::kFloat) return any_blocks || by_row || by_tensor;
      return codec.rule == Rule::kMx && blocks;
    case Element::kInt8:
      return (codec.rule == Rule::kFloat && blocks) || rotated;
    case Element::kInt2:
    case Element::kInt4:
    case Element::kInt6:
      return rotated;
    case Element::kCubic:
      return codec.rule == Rule::kBf16 && rows == 1 && cols == 64;
    case Element::kE2M1:
      return (codec.rule == Rule::kMx || codec.rule == Rule::kNv) && blocks;
    case Element::kExact:
      return codec.rule == Rule::kNone;
  }
  return false;
}

// The kernels' dispatch takes any other codec for the last one that it tests.
inline void check_is_implemented(const Codec& codec) {
  if (is_implemented(codec)) return;
  throw std::invalid_argument(
      "no kernel takes element " + std::to_string(static_cast<int>(codec.element)) + " with rule " +
      std::to_string(static_cast<int>(codec.rule)) + " in blocks of " +
      std::to_string(codec.block_rows) + "x" + std::to_string(codec.block_cols));
}

}  // namespace fp8comm
