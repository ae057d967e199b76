// A segment's geometry: how it is cut into the dense patches that the loops work on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "codec/rotated.h"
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

// Whole rows, or part of one row, as the loops see them: at most kPatchSize elements and
// kMaxGranules granules. Each row is padded to `pitch`, and the last one to a whole step.
struct Patch : Region {
  int pitch;
  int size;

  int count() const { return rows * cols; }
  bool is_padded() const { return size != count(); }
};

class Matrix {
 public:
  // Without `blocks`, only the order of the elements matters.
  Matrix(const Codec& codec, const Segment& segment, bool blocks)
      : segment(segment), item_size_(item_size(codec.dtype)) {
    blocks = blocks && codec.rule != Rule::kNone && codec.block_rows != kWhole;
    code_bits_ = code_bits(codec.element);
    code_padding_ = codec.rule == Rule::kHadamard ? kRotatedBlock : 8 / code_bits_;
    if (blocks) choose_granule(codec);
    const bool whole_blocks =
        granule_is_block_ && row_shift_ == 0 && segment.cols % row_padding_ == 0;
    if (!blocks || whole_blocks) join_rows();
    patch_size_ = std::min(kPatchSize, kMaxGranules << shift_);
    patch_rows_ = choose_patch_rows();
    blocks_across_ = ((this->segment.cols - 1) >> col_shift_) + 1;
  }

  Segment segment;  // With each run joined into one row, where that moves no block.
  const Home* home = nullptr;

  int shift() const { return shift_; }
  // If so, a group is a single patch, too.
  bool granule_is_block() const { return granule_is_block_; }
  Region whole() const { return {0, 0, segment.rows, segment.cols}; }

  Tiling patches(const Region& region) const { return {region, patch_rows_, patch_size_}; }

  // As patches, but with much more of a long row.
  Tiling strips() const { return {whole(), patch_rows_, kStripSize}; }

  Patch padded(const Region& region) const {
    const int pitch = round_up(region.cols, row_padding_);
    return {region, pitch, int(round_up(region.rows * pitch, std::max(kStep, 1 << shift_)))};
  }

  // Regions of whole blocks, each with at most kMaxGranules of them.
  Tiling block_groups() const {
    if (row_shift_ == kAll) return patches(whole());
    const int64_t rows = std::max(patch_rows_ >> row_shift_, int64_t{1}) << row_shift_;
    return {whole(), rows, col_shift_ == kAll ? segment.cols : patch_size_};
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
  void gather(const Loops& loops, const Patch& patch, const uint32_t* granules,
              uint32_t* blocks) const {
    if (granule_is_block_) return loops.raise(granules, count_blocks(patch), blocks);
    for_each_granule_row(patch, [&](int granule, int64_t block, int count) {
      const uint32_t* row = granules + granule;
      if (blocks_across_ > 1) return loops.raise(row, count, blocks + block);
      blocks[block] = std::max(blocks[block], *std::max_element(row, row + count));
    });
  }

  // The opposite: each granule gets its block's factor, in `scratch` if they must be moved.
  Factors spread(const Patch& patch, const float* blocks, float* scratch) const {
    if (count_blocks(patch) == 1) return {blocks, Factors::kShared};
    if (granule_is_block_ || patch.rows == 1) return {blocks, shift_};
    std::fill_n(scratch, patch.size >> shift_, 0.0f);
    for_each_granule_row(patch, [&](int granule, int64_t block, int count) {
      if (blocks_across_ > 1) {
        std::copy_n(blocks + block, count, scratch + granule);
      } else {
        std::fill_n(scratch + granule, count, blocks[block]);
      }
    });
    return {scratch, shift_};
  }

  // The byte offset in the plain tensor, before any peer's.
  int64_t tensor_offset(const Region& region) const {
    const int64_t run = region.row / segment.rows_per_run, row = region.row % segment.rows_per_run;
    return segment.tensor_offset + run * segment.run_stride +
           (row * segment.cols + region.col) * item_size_;
  }

  // Whether the patch lies in one run of the plain tensor.
  bool is_contiguous(const Patch& patch) const {
    return patch.rows == 1 || patch.row % segment.rows_per_run + patch.rows <= segment.rows_per_run;
  }

  // Calls visit(tensor offset, elements before, elements) for each run's part of the patch.
  template <typename Visit>
  void for_each_run(const Patch& patch, Visit visit) const {
    const int64_t row_bytes = segment.cols * item_size_;
    int64_t offset = tensor_offset(patch), skipped = patch.row % segment.rows_per_run;
    for (int64_t row = 0; row < patch.rows; skipped = 0) {
      const int64_t rows = std::min(segment.rows_per_run - skipped, patch.rows - row);
      visit(offset, row * patch.cols, rows * patch.cols);
      offset += segment.run_stride - skipped * row_bytes;
      row += rows;
    }
  }

  // The number of elements before a region, where the segment is dense.
  int64_t position(const Region& region) const { return region.row * segment.cols + region.col; }

  int64_t code_bytes(int64_t count) const {
    return round_up(count, code_padding_) * code_bits_ / 8;
  }
  int64_t code_offset(const Region& region) const {
    return segment.data_offset + region.row * code_bytes(segment.cols) + code_bytes(region.col);
  }

 private:
  static constexpr int kAll = 62;  // As a block's log2 extent.
  static constexpr int kStripSize = 32 * kPatchSize;

  // The widest granule that fits in a block and does not pad rows needlessly.
  void choose_granule(const Codec& codec) {
    const int widest = codec.block_cols == kWhole ? kMaxShift : __builtin_ctz(codec.block_cols);
    shift_ = __builtin_ctz(code_padding_);
    while (shift_ < widest && (1 << shift_) < segment.cols) ++shift_;
    const bool short_rows = segment.cols <= 1 << shift_;
    const bool long_blocks = codec.block_cols == kWhole && !short_rows;
    if (long_blocks && segment.cols % (1 << shift_) != 0) --shift_;
    row_padding_ = 1 << shift_;
    row_shift_ = __builtin_ctz(codec.block_rows);
    col_shift_ = long_blocks ? kAll : shift_;
    // A tile's short rows follow each other, so a granule can take several.
    if (short_rows) shift_ = std::min(shift_ + row_shift_, kMaxShift);
    granule_is_block_ = shift_ == row_shift_ + col_shift_;
  }

  void join_rows() {
    segment.cols *= segment.rows_per_run;
    segment.rows /= segment.rows_per_run;
    segment.rows_per_run = 1;
  }

  int64_t choose_patch_rows() const {
    const int64_t pitch = round_up(segment.cols, row_padding_), rows = patch_size_ / pitch;
    // This many rows make whole steps, which spares the patch its padding.
    const int64_t multiple = kStep / std::gcd(pitch, kStep);
    return rows > multiple ? rows & -multiple : std::max(rows, int64_t{1});
  }

  int64_t block_at(int64_t row, int64_t col) const {
    return (row >> row_shift_) * blocks_across_ + (col >> col_shift_);
  }

  // Calls visit(first granule, first block, granules), counting from the patch's own: for each
  // row, or for each block where one spans the matrix.
  template <typename Visit>
  void for_each_granule_row(const Patch& patch, Visit visit) const {
    if (row_shift_ == kAll) return visit(0, 0, patch.size >> shift_);
    const int64_t height = blocks_across_ == 1 ? 1 << row_shift_ : 1, first = first_block(patch);
    for (int64_t row = 0; row < patch.rows; row += height) {
      const int64_t elements = std::min(height, patch.rows - row) * patch.pitch;
      visit(row * patch.pitch >> shift_, block_at(patch.row + row, patch.col) - first,
            ((elements - 1) >> shift_) + 1);
    }
  }

  int item_size_;
  int code_bits_;
  int code_padding_;  // Each row's codes are filled up to a multiple of this many.
  int shift_ = kMaxShift;
  int row_padding_ = 1;
  int row_shift_ = kAll;
  int col_shift_ = kAll;
  bool granule_is_block_ = false;
  int patch_size_;
  int64_t patch_rows_;
  int64_t blocks_across_;
};

}  // namespace fp8comm::cpu
