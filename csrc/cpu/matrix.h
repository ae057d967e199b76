// A segment's geometry: how it is cut into the dense patches that the loops work on.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/loops.h"

namespace fp8comm::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t power_of_two) {
  return (a + power_of_two - 1) & -power_of_two;
}

struct Region {
  int64_t row, col, rows, cols;
};

// A region cut into equal parts, row-major; those at the edges are smaller.
class Tiling {
 public:
  Tiling(const Region& whole, int64_t rows, int64_t cols)
      : whole_(whole), rows_(rows), cols_(cols), across_(ceil_div(whole.cols, cols)) {}

  int64_t size() const { return ceil_div(whole_.rows, rows_) * across_; }

  Region operator[](int64_t index) const {
    const int64_t row = index / across_ * rows_, col = index % across_ * cols_;
    return {whole_.row + row, whole_.col + col, std::min(rows_, whole_.rows - row),
            std::min(cols_, whole_.cols - col)};
  }

 private:
  Region whole_;
  int64_t rows_, cols_, across_;
};

// Whole rows, or part of one row, as the loops see them: at most kPatchSize elements, each row
// padded to whole granules, and the last one to a whole step.
struct Patch : Region {
  int pitch;
  int size;

  bool is_padded() const { return size != rows * cols; }
};

class Matrix {
 public:
  // Without `blocks`, only the order of the elements matters.
  Matrix(const Codec& codec, const Segment& segment, bool blocks)
      : segment(segment), item_size_(item_size(codec.dtype)) {
    blocks = blocks && codec.rule != Rule::kNone && codec.block_rows != kWhole;
    nibbles_ = codec.element == Element::kE2M1;
    if (blocks) choose_granule(codec);
    const bool whole_granules = segment.cols % (1 << shift_) == 0;
    if (!blocks || (granule_is_block_ && whole_granules)) join_rows();
    blocks_across_ = ((this->segment.cols - 1) >> col_shift_) + 1;
  }

  Segment segment;  // With each run joined into one row, where that moves no block.
  const Home* home = nullptr;

  int shift() const { return shift_; }
  Region whole() const { return {0, 0, segment.rows, segment.cols}; }

  Tiling patches(const Region& region) const { return {region, patch_rows(), kPatchSize}; }

  Patch padded(const Region& region) const {
    const int pitch = round_up(region.cols, row_padding_);
    return {region, pitch, int(round_up(region.rows * pitch, std::max(kStep, 1 << shift_)))};
  }

  // Regions of whole blocks, each with at most kMaxGranules of them.
  Tiling block_groups() const {
    if (row_shift_ == kAll) return patches(whole());
    const int64_t rows = std::max(patch_rows() >> row_shift_, int64_t{1}) << row_shift_;
    return {whole(), rows, col_shift_ == kAll ? segment.cols : kPatchSize};
  }

  // From most elements to their counterparts in the next group, if the segment is dense.
  int group_stride() const {
    const bool tiles = row_shift_ != kAll && row_shift_ > 0 && segment.cols <= kPatchSize;
    return tiles ? std::max<int>(segment.cols << row_shift_, kPatchSize) : kPatchSize;
  }

  // The blocks that a patch or a group touches are adjacent among the scales.
  int64_t first_block(const Region& region) const { return block_at(region.row, region.col); }
  int count_blocks(const Region& region) const {
    return block_at(region.row + region.rows - 1, region.col + region.cols - 1) -
           first_block(region) + 1;
  }

  // Raises each block's value, from the patch's first block on, to the largest of its granules'.
  void gather(const Patch& patch, const uint32_t* granules, uint32_t* blocks) const {
    if (granule_is_block_) {
      std::copy_n(granules, count_blocks(patch), blocks);
      return;
    }
    for_each_granule_row(patch, [&](int granule, int64_t block, int count) {
      if (col_shift_ == kAll) {
        const uint32_t* row = granules + granule;
        blocks[block] = std::max(blocks[block], *std::max_element(row, row + count));
      } else {
        for (int i = 0; i < count; ++i) {
          blocks[block + i] = std::max(blocks[block + i], granules[granule + i]);
        }
      }
    });
  }

  // The opposite: each granule gets its block's factor, in `scratch` if they must be moved.
  Factors spread(const Patch& patch, const float* blocks, float* scratch) const {
    if (count_blocks(patch) == 1) return {blocks, Factors::kShared};
    if (granule_is_block_ || patch.rows == 1) return {blocks, shift_};
    for_each_granule_row(patch, [&](int granule, int64_t block, int count) {
      if (col_shift_ == kAll) {
        std::fill_n(scratch + granule, count, blocks[block]);
      } else {
        std::copy_n(blocks + block, count, scratch + granule);
      }
    });
    return {scratch, shift_};
  }

  // The byte offset in the plain tensor, before any peer's or addend's.
  int64_t tensor_offset(const Region& region) const {
    const int64_t run = region.row / segment.rows_per_run, row = region.row % segment.rows_per_run;
    return segment.tensor_offset + run * segment.run_stride +
           (row * segment.cols + region.col) * item_size_;
  }

  // Whether the loops can work on the plain tensor itself.
  bool is_dense(const Patch& patch) const {
    return !patch.is_padded() &&
           patch.row % segment.rows_per_run + patch.rows <= segment.rows_per_run;
  }

  // Calls visit(tensor offset, position in the patch) for each row.
  template <typename Visit>
  void for_each_row(const Patch& patch, Visit visit) const {
    const int64_t row_bytes = segment.cols * item_size_;
    int64_t offset = tensor_offset(patch), row_in_run = patch.row % segment.rows_per_run;
    for (int row = 0; row < patch.rows; ++row, offset += row_bytes) {
      visit(offset, row * patch.pitch);
      if (++row_in_run < segment.rows_per_run) continue;
      offset += segment.run_stride - row_in_run * row_bytes;
      row_in_run = 0;
    }
  }

  // The number of elements before a region, where the segment is dense.
  int64_t position(const Region& region) const { return region.row * segment.cols + region.col; }

  int64_t code_bytes(int64_t count) const { return nibbles_ ? (count + 1) / 2 : count; }
  int64_t code_offset(const Region& region) const {
    return segment.data_offset + region.row * code_bytes(segment.cols) + code_bytes(region.col);
  }

 private:
  static constexpr int kAll = 62;  // As a block's log2 extent.

  // The widest granule that fits in a block and does not pad rows needlessly.
  void choose_granule(const Codec& codec) {
    const int widest = codec.block_cols == kWhole ? kMaxShift : __builtin_ctz(codec.block_cols);
    shift_ = kMinShift;
    while (shift_ < widest && (1 << shift_) < segment.cols) ++shift_;
    const bool long_blocks = codec.block_cols == kWhole && segment.cols > 1 << shift_;
    if (long_blocks && segment.cols % (1 << shift_) != 0) --shift_;
    row_padding_ = 1 << shift_;
    row_shift_ = __builtin_ctz(codec.block_rows);
    col_shift_ = long_blocks ? kAll : shift_;
    granule_is_block_ = codec.block_rows == 1 && !long_blocks;
  }

  void join_rows() {
    segment.cols *= segment.rows_per_run;
    segment.rows /= segment.rows_per_run;
    segment.rows_per_run = 1;
  }

  int64_t patch_rows() const {
    const int64_t pitch = round_up(segment.cols, row_padding_), rows = kPatchSize / pitch;
    // Any four rows of granules make whole steps, which spares the patch its padding.
    return pitch % kStep != 0 && rows > 4 ? rows & -4 : std::max(rows, int64_t{1});
  }

  int64_t block_at(int64_t row, int64_t col) const {
    return (row >> row_shift_) * blocks_across_ + (col >> col_shift_);
  }

  // Calls visit(first granule, first block, granules) for each row, counting from the patch's own.
  template <typename Visit>
  void for_each_granule_row(const Patch& patch, Visit visit) const {
    if (row_shift_ == kAll) return visit(0, 0, patch.size >> shift_);
    const int count = patch.pitch >> shift_;
    for (int row = 0; row < patch.rows; ++row) {
      visit(row * count, block_at(patch.row + row, patch.col) - first_block(patch), count);
    }
  }

  int item_size_;
  bool nibbles_;
  int shift_ = kMaxShift;
  int row_padding_ = 1;
  int row_shift_ = kAll;
  int col_shift_ = kAll;
  bool granule_is_block_ = false;
  int64_t blocks_across_;
};

}  // namespace fp8comm::cpu
