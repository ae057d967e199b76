#include "cuda/layout.h"

#include <algorithm>
#include <stdexcept>

#include "codec/floats.h"

namespace fp8comm::cuda {
namespace {

constexpr int64_t kMaxPatches = int64_t{1} << 31;
constexpr int kLogTileWidth = 3;  // In chunks: the widest fixed block.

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
  tiling.data_stride = codec.element == Element::kExact ? segment.cols * item_size(codec.wire_dtype)
                       : codec.element == Element::kE2M1 ? ceil_div(segment.cols, 2)
                                                         : segment.cols;
  const int64_t blocks = codec.block_cols == kWhole ? 1 : ceil_div(segment.cols, codec.block_cols);
  tiling.scale_stride = blocks * (codec.rule == Rule::kFloat ? sizeof(float) : 1);
  tiling.tensor_offset = segment.tensor_offset;
  tiling.data_offset = segment.data_offset;
  tiling.scale_offset = segment.scale_offset;
  tiling.amax_offset = segment.amax_offset;
  tiling.sum_offset = segment.sum_offset;
  return tiling;
}

// Wide patches touch memory best, so a narrower one must save an eighth of the warps.
int thriftiest_width(int64_t rows, int64_t chunks) {
  const auto patches = [&](int log_width) {
    return ceil_div(rows, kSlots >> log_width) * ceil_div(chunks, 1 << log_width);
  };
  const int widest = std::min(ceil_log2(chunks), kLogSlots);
  int best = widest;
  // Stopping at 128 columns keeps every block inside one patch.
  for (int log_width = widest - 1; log_width >= kLogTileWidth; --log_width) {
    if (8 * patches(log_width) <= 7 * patches(best)) best = log_width;
  }
  return best;
}

// Chooses the patches' shape and returns their number.
int64_t cut(const Codec& codec, const BlockShape& block, Tiling& tiling) {
  const int64_t chunks = ceil_div(tiling.cols, kChunk);
  const bool row_blocks = codec.block_rows == 1 && codec.block_cols == kWhole;
  if (codec.block_rows > 1) {
    // As high as a tile, if that leaves it as wide as one.
    tiling.log_width = std::clamp(kLogSlots - block.log_rows, block.log_chunks, kLogTileWidth);
    tiling.log_group = block.log_stack;
  } else if (row_blocks) {
    tiling.log_width = std::min(ceil_log2(chunks), kLogSlots);
    tiling.log_group = ceil_log2(chunks) - tiling.log_width;
  } else {
    tiling.log_width = thriftiest_width(tiling.rows, chunks);
  }
  int64_t across = ceil_div(chunks, 1 << tiling.log_width);
  if (row_blocks && tiling.log_group <= kLogMaxWarps) across = round_up(across, tiling.log_group);
  tiling.patches_across = static_cast<uint32_t>(across);
  return across * round_up(ceil_div(tiling.rows, kSlots >> tiling.log_width), block.log_stack);
}

BlockSlots block_slots(const BlockShape& block, int log_patch_width) {
  const int log_width = std::min(block.log_chunks, log_patch_width);
  const int log_height = std::min(block.log_rows, kLogSlots - log_patch_width);
  const int slot_bits = ((1 << log_width) - 1) | ((1 << log_height) - 1) << log_patch_width;
  return {slot_bits / kLanes + 1, slot_bits % kLanes, log_width, log_height};
}

template <typename T>
void append(std::string& image, const std::vector<T>& list) {
  image.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T));
}

}  // namespace

Layout::Layout(const Table& table)
    : peers(table.peers), addends(table.addends), codec(table.codec), block(block_shape(codec)) {
  for (size_t index = 0; index < peers.size(); ++index) {
    if (peers[index].packed_offset != kOwn) continue;
    if (own_peer >= 0) throw std::invalid_argument("the CUDA kernels take at most one OWN peer");
    own_peer = static_cast<int>(index);
  }
  int64_t patches = 0;
  for (const Segment& segment : table.segments) {
    Tiling tiling = reshape(codec, segment);
    const int64_t count = cut(codec, block, tiling);
    tiling.block = block_slots(block, tiling.log_width);
    // A group that shares its amax through shared memory must not straddle two thread blocks.
    if (tiling.log_group <= kLogMaxWarps) patches = round_up(patches, tiling.log_group);
    tiling.first_patch = static_cast<uint32_t>(patches);
    patches += count;
    if (patches >= kMaxPatches) {
      throw std::length_error(
          "the CUDA kernels take fewer than 2^31 patches of up to 2,048 elements per peer, but "
          "this table has " +
          std::to_string(patches) + " or more; split the tensor");
    }
    tilings.push_back(tiling);
    first_patches.push_back(tiling.first_patch);
    log_groups |= uint64_t{1} << tiling.log_group;
    strides_are_whole_elements &=
        (tiling.row_stride | tiling.run_gap) % item_size(codec.dtype) == 0;
  }
  num_patches = static_cast<uint32_t>(patches);
}

bool Layout::is_inline() const {
  return tilings.size() == 1 && peers.size() <= kMaxInline && addends.size() <= kMaxInline;
}

std::string Layout::image() const {
  std::string image;
  append(image, tilings);
  append(image, peers);
  append(image, addends);
  append(image, first_patches);
  return image;
}

}  // namespace fp8comm::cuda
