#include "cuda/layout.h"

#include <algorithm>
#include <stdexcept>

#include "codec/rotated.h"
#include "codec/scales.h"

namespace fp8comm::cuda {
namespace {

constexpr int64_t kMaxPatches = int64_t{1} << 31;
constexpr int kAlignment = 16;
constexpr int64_t kMinAlignedBody = 1 << 20;  // Less does not pay for its tail's launch.
constexpr int kLogTileWidth = 3;              // In chunks: the widest fixed block.

int64_t ceil_div(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

int64_t round_up(int64_t value, int log_multiple) {
  return ceil_div(value, int64_t{1} << log_multiple) << log_multiple;
}

int ceil_log2(int64_t value) {
  int log = 0;
  while (int64_t{1} << log < value) ++log;
  return log;
}

// A rotated block has all its codes, however few of its values there are.
int64_t padded(const Codec& codec, int64_t cols) {
  return codec.rule == Rule::kHadamard ? ceil_div(cols, kRotatedBlock) * kRotatedBlock : cols;
}

BlockShape block_shape(const Codec& codec) {
  if (codec.block_rows == kWhole || codec.rule == Rule::kNone) return {kLogWhole, kLogWhole, 0};
  if (codec.block_cols == kWhole) return {0, kLogWhole, 0};
  const int log_rows = ceil_log2(codec.block_rows);
  const int log_chunks = ceil_log2(codec.block_cols / kChunk);
  return {log_rows, log_chunks, std::max(log_rows + log_chunks - kLogSlots, 0)};
}

// Rows can be laid end to end if that moves no block boundary.
bool can_join_rows(const Codec& codec, int64_t cols) {
  if (codec.block_rows == kWhole || codec.rule == Rule::kNone) return true;
  return codec.block_rows == 1 && codec.block_cols != kWhole && cols % codec.block_cols == 0;
}

Tiling reshape(const Codec& codec, Segment segment) {
  if (can_join_rows(codec, segment.cols)) {
    segment.cols *= segment.rows_per_run;
    segment.rows /= segment.rows_per_run;
    segment.rows_per_run = 1;
  }
  Tiling tiling{};
  tiling.rows = segment.rows;
  tiling.cols = segment.cols;
  tiling.rows_per_run = segment.rows_per_run;
  tiling.row_stride = segment.cols * item_size(codec.dtype);
  if (segment.rows_per_run < segment.rows && segment.rows_per_run == 1) {
    tiling.row_stride = segment.run_stride;
  } else if (segment.rows_per_run < segment.rows) {
    tiling.run_gap = segment.run_stride - segment.rows_per_run * tiling.row_stride;
  }
  tiling.data_stride = codec.element == Element::kExact
                           ? segment.cols * item_size(codec.wire_dtype)
                           : ceil_div(padded(codec, segment.cols) * code_bits(codec.element), 8);
  const int64_t blocks = codec.block_cols == kWhole ? 1 : ceil_div(segment.cols, codec.block_cols);
  tiling.scale_stride = blocks * scale_bytes(codec.rule);
  tiling.tensor_offset = segment.tensor_offset;
  tiling.data_offset = segment.data_offset;
  tiling.scale_offset = segment.scale_offset;
  tiling.amax_offset = segment.amax_offset;
  tiling.sum_offset = segment.sum_offset;
  return tiling;
}

// Wide patches touch memory best, so narrow ones must save an eighth of the warps. At 128 columns,
// they still hold whole blocks.
int thriftiest_width(int64_t rows, int64_t chunks) {
  const auto patches = [&](int log_width) {
    return ceil_div(rows, kSlots >> log_width) * ceil_div(chunks, 1 << log_width);
  };
  const int narrow = std::min(ceil_log2(chunks), kLogTileWidth);
  return 8 * patches(narrow) <= 7 * patches(kLogSlots) ? narrow : kLogSlots;
}

BlockSlots block_slots(const BlockShape& block, int log_patch_width) {
  const int log_width = std::min(block.log_chunks, log_patch_width);
  const int log_height = std::min(block.log_rows, kLogSlots - log_patch_width);
  const int slot_bits = ((1 << log_width) - 1) | ((1 << log_height) - 1) << log_patch_width;
  return {slot_bits / kLanes + 1, slot_bits % kLanes, log_width, log_height};
}

// Chooses the patches' shape.
Tiling cut(const Codec& codec, const BlockShape& block, Tiling tiling) {
  const int64_t chunks = ceil_div(padded(codec, tiling.cols), kChunk);
  if (codec.block_rows > 1) {
    // As high as a tile, if that leaves it as wide as one.
    tiling.log_width = std::clamp(kLogSlots - block.log_rows, block.log_chunks, kLogTileWidth);
    tiling.log_group = block.log_stack;
  } else if (codec.block_rows == 1 && codec.block_cols == kWhole) {
    tiling.log_width = std::min(ceil_log2(chunks), kLogSlots);
    tiling.log_group = ceil_log2(chunks) - tiling.log_width;
  } else {
    tiling.log_width = thriftiest_width(tiling.rows, chunks);
  }
  tiling.block = block_slots(block, tiling.log_width);
  return tiling;
}

int64_t count_across(const Codec& codec, const Tiling& tiling) {
  const int64_t across = ceil_div(tiling.cols, kChunk << tiling.log_width);
  const bool shares_rows = codec.block_rows == 1 && tiling.log_group <= kLogMaxWarps;
  return shares_rows ? round_up(across, tiling.log_group) : across;
}

// Whether each of its rows starts on a boundary, wherever a peer may have it.
bool has_aligned_rows(const Table& table, size_t index, const Tiling& tiling, int64_t peer_bits) {
  int64_t bits = tiling.data_offset;
  if (table.homes.empty()) {
    bits |= tiling.tensor_offset | peer_bits;
  } else {
    bits |= table.homes[index].offset | table.homes[index].peer_stride;
  }
  if (tiling.rows > 1) bits |= tiling.row_stride;
  return bits % kAlignment == 0 && tiling.run_gap == 0 &&
         tiling.scale_offset % scale_bytes(table.codec.rule) == 0;
}

// They count in 32 bits, and need slots and scales that lie evenly from step to step.
bool suits_aligned_kernels(const Tiling& tiling) {
  const bool is_even = (tiling.log_width == kLogSlots || tiling.log_width <= kLogTileWidth) &&
                       tiling.block.steps != 2;
  const bool is_small = tiling.rows == 1 ? tiling.cols < int64_t{kChunk} << 30
                                         : tiling.rows < 1 << 30 &&
                                               std::max(tiling.row_stride, tiling.cols) < 1 << 24;
  return tiling.cols % kChunk == 0 && tiling.log_group <= kLogMaxWarps && is_even && is_small;
}

Tiling with_steps(const Codec& codec, const BlockShape& block, Tiling tiling) {
  const int64_t rows = kLanes >> tiling.log_width, chunks = rows == 0 ? kLanes : 0;
  tiling.chunks = static_cast<int32_t>(tiling.cols / kChunk);
  tiling.plain_step = rows * tiling.row_stride + chunks * kChunk * item_size(codec.dtype);
  tiling.data_step =
      rows * tiling.data_stride + chunks * kChunk / (codec.element == Element::kE2M1 ? 2 : 1);
  tiling.scale_step = (rows >> block.log_rows) * tiling.scale_stride +
                      (chunks >> block.log_chunks) * scale_bytes(codec.rule);
  return tiling;
}

// A single row without its first `cols`, which are whole blocks.
Tiling tail_of(const Codec& codec, Tiling row, int64_t cols) {
  row.cols -= cols;
  row.tensor_offset += cols * item_size(codec.dtype);
  row.data_offset += codec.element == Element::kE2M1 ? cols / 2 : cols;
  if (codec.block_cols != kWhole)
    row.scale_offset += cols / codec.block_cols * scale_bytes(codec.rule);
  row.sum_skip = cols;
  return row;
}

template <typename T>
void append(std::string& image, const std::vector<T>& list) {
  image.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T));
}

}  // namespace

Layout::Layout(const Table& table)
    : peers(table.peers),
      codec(table.codec),
      block(block_shape(codec)),
      max_sms(table.max_sms),
      base_shift(table.base_shift),
      flags_index(table.flags_index),
      has_one_segment(table.segments.size() == 1) {
  int64_t plain_bits = 0, packed_bits = 0;
  for (const Peer& peer : table.peers) {
    const bool is_own = peer.packed_offset == kOwn;
    if (is_own && own_peer >= 0)
      throw std::invalid_argument("the CUDA kernels take at most one OWN peer");
    if (is_own) own_peer = static_cast<int>(peer_numbers.size());
    plain_bits |= peer.tensor_offset;
    packed_bits |= is_own ? 0 : peer.packed_offset;
    peer_numbers.push_back(peer.tensor_offset / table.peer_stride);
  }
  // `exact` only moves bytes, which the general kernels do at no cost in instructions. The
  // rotated formats have kernels of their own.
  const bool may_align = codec.element != Element::kExact && codec.rule != Rule::kHadamard &&
                         packed_bits % kAlignment == 0;
  const bool may_split = codec.block_rows == kWhole || codec.block_cols != kWhole;

  std::vector<Tiling> aligned_tilings, edge_tilings;
  for (size_t index = 0; index < table.segments.size(); ++index) {
    Tiling tiling = reshape(codec, table.segments[index]);
    tiling.segment = static_cast<int32_t>(index);
    if (!table.homes.empty()) {
      const auto [tensor, offset, peer_stride] = table.homes[index];
      relocations.push_back(
          {tensor, offset - tiling.tensor_offset, peer_stride - table.peer_stride});
    }
    strides_are_whole_elements &=
        (tiling.row_stride | tiling.run_gap) % item_size(codec.dtype) == 0;
    const bool starts_aligned = may_align && has_aligned_rows(table, index, tiling, plain_bits);
    if (starts_aligned && may_split && tiling.rows == 1 && tiling.cols > kMinAlignedBody &&
        tiling.cols % kChunk != 0) {
      const int64_t body = tiling.cols / kPatchElements * kPatchElements;
      edge_tilings.push_back(cut(codec, block, tail_of(codec, tiling, body)));
      tiling.cols = body;
    }
    tiling = cut(codec, block, tiling);
    if (starts_aligned && suits_aligned_kernels(tiling)) {
      aligned_tilings.push_back(with_steps(codec, block, tiling));
      sums_are_aligned &= tiling.sum_offset % kAlignment == 0;
    } else {
      edge_tilings.push_back(tiling);
    }
  }
  aligned = append_tilings(aligned_tilings, 0);
  // No thread block of either launch reaches into the other's patches.
  edges = append_tilings(edge_tilings,
                         edge_tilings.empty() ? aligned.end : round_up(aligned.end, kLogMaxWarps));
}

Patches Layout::append_tilings(const std::vector<Tiling>& more, int64_t begin) {
  int64_t end = begin;
  uint64_t log_groups = 0;
  for (Tiling tiling : more) {
    // A group that shares its amax through shared memory must not straddle two thread blocks.
    if (tiling.log_group <= kLogMaxWarps) end = round_up(end, tiling.log_group);
    tiling.first_patch = static_cast<uint32_t>(end);
    const int64_t across = count_across(codec, tiling);
    tiling.patches_across = static_cast<uint32_t>(across);
    end += across * round_up(ceil_div(tiling.rows, kSlots >> tiling.log_width), block.log_stack);
    if (end >= kMaxPatches) {
      throw std::length_error(
          "the CUDA kernels take fewer than 2^31 patches of up to 2,048 elements per peer, but "
          "this table has " +
          std::to_string(end) + " or more; split the tensor");
    }
    tilings.push_back(tiling);
    first_patches.push_back(tiling.first_patch);
    log_groups |= uint64_t{1} << tiling.log_group;
  }
  return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end), log_groups};
}

bool Layout::is_inline() const {
  return has_one_segment && relocations.empty() && peers.size() <= kMaxInline;
}

std::string Layout::image() const {
  std::string image;
  append(image, tilings);
  append(image, peers);
  append(image, relocations);
  append(image, peer_numbers);
  append(image, first_patches);
  return image;
}

}  // namespace fp8comm::cuda
