// How a table is cut into patches, the work of one warp each. Plain C++, computed once per table.
//
// A *chunk* is 16 adjacent elements of a row. A *patch* is a rectangle of 128 chunks whose width
// is a power of two. Its *slots* number the chunks row by row, and in each of four *steps* a lane
// works on slot `32 * step + lane`.
//
// A segment is *aligned* if its rows are whole chunks, evenly spaced, and start on 16-byte
// boundaries. Those have kernels of their own, and the general kernels take the rest, the *edges*.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "codec/launch.h"

namespace fp8comm::cuda {

constexpr int kLanes = 32;
constexpr int kLogChunk = 4;
constexpr int kChunk = 1 << kLogChunk;
constexpr int kLogSlots = 7;
constexpr int kSlots = 1 << kLogSlots;
constexpr int kSteps = kSlots / kLanes;
constexpr int kPatchElements = kSlots * kChunk;

constexpr int kLogMaxWarps = 4;
constexpr int kLogWhole = 62;  // As a shift: every index lies in block 0.

// Tables of one segment and up to this many peers travel as kernel arguments.
constexpr int kMaxInline = 16;

// So do up to this many base addresses. More are written to device memory first.
constexpr int kMaxInlineShifts = 48;

// Which slots of a patch share a scale: some adjacent steps of some lanes.
struct BlockSlots {
  int32_t steps;
  int32_t lane_bits;  // The lanes' numbers differ only in these bits.
  int32_t log_width;  // In chunks.
  int32_t log_height;
};

// A segment, reshaped into the longest rows that its blocks allow, and its patches.
struct alignas(16) Tiling {
  int64_t rows;
  int64_t cols;
  // In the plain tensor, row r starts at r * row_stride + r / rows_per_run * run_gap.
  int64_t row_stride;
  int64_t rows_per_run;
  int64_t run_gap;
  int64_t data_stride;
  int64_t scale_stride;
  int64_t tensor_offset;
  int64_t data_offset;
  int64_t scale_offset;
  int64_t amax_offset;
  int64_t sum_offset;
  int64_t sum_skip;  // Elements of the segment's sum that come before this part of it.
  int32_t segment;   // In the table.
  uint32_t first_patch;
  uint32_t patches_across;
  int32_t log_width;  // Of a patch, in chunks.
  int32_t log_group;  // A row or tile larger than a patch is this many consecutive patches.
  BlockSlots block;

  // For an aligned segment: its width, and the bytes from a slot to that 32 further on.
  int32_t chunks;
  uint32_t plain_step;
  uint32_t data_step;
  uint32_t scale_step;
};

// From a place in the plain tensor to that in a segment's home is `shift + peer number * gain`.
struct Relocation {
  int64_t tensor;
  int64_t shift;
  int64_t gain;
};

struct BlockShape {
  int log_rows;
  int log_chunks;
  int log_stack;  // How many patches lie on top of each other in one block.
};

// Consecutive patches of each peer.
struct Patches {
  uint32_t begin = 0;
  uint32_t end = 0;
  uint64_t log_groups = 0;  // A bit for each `log_group` that occurs.

  bool empty() const { return begin == end; }
};

struct Layout {
  explicit Layout(const Table& table);

  bool is_inline() const;

  // What a device needs of a table that is not inline: these five lists, one after the other.
  std::string image() const;
  std::vector<Tiling> tilings;  // The aligned ones first.
  std::vector<Peer> peers;
  std::vector<Relocation> relocations;  // One for each segment, if they have homes.
  std::vector<int64_t> peer_numbers;    // Each one's tensor offset, in the table's peer strides.
  std::vector<uint32_t> first_patches;

  Codec codec;
  BlockShape block;
  int own_peer = -1;
  int max_sms;
  int base_shift;
  int flags_index;
  Patches aligned, edges;
  bool has_one_segment;
  bool sums_are_aligned = true;  // Those of the aligned segments.
  bool strides_are_whole_elements = true;

 private:
  Patches append_tilings(const std::vector<Tiling>& more, int64_t begin);
};

}  // namespace fp8comm::cuda
