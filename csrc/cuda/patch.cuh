// A kernel's arguments, and where in each buffer a warp's patch lies.
#pragma once

#include "codec/scales.h"
#include "cuda/values.cuh"

namespace fp8comm::cuda {

// A patch has at most one float32 scale per slot.
constexpr int kScaleStageBytes = kSlots * sizeof(float);

// Where a warp's stages start in its share of shared memory; the one for plain values is first.
struct Stages {
  int spare;   // For a base or a residual, and for results in another dtype or as codes.
  int packed;  // For scales followed, when decoding, by codes; `reduce` has several of these.
  int packed_bytes;
  int warp_bytes;
};

struct IndexedPeer : Peer {
  int index;
};

struct Launch {
  Codec codec;
  BlockShape block;
  Buffers operands;
  Stages stages;
  int log_warps;      // Per thread block. A larger group finds its amax in a launch of its own.
  bool shares_amax;   // Whether any group's warps meet in shared memory.
  bool large_groups;  // Whether `amax` and `visit_slots` serve those larger groups, not segments.
  uint32_t first_patch;
  uint32_t num_blocks;  // For each peer. The grid may have fewer, which then take turns.
  int num_segments;
  int num_peers;
  int own_peer;
  int sum_size;  // Of an element.
  int base_shift;
  int flags_index;

  // The table is either in device memory or, if these are null, in the fields below them.
  const Tiling* tilings;
  const Peer* peers;
  const Relocation* relocations;
  const int64_t* peer_numbers;
  const uint32_t* first_patches;
  Tiling inline_tilings[2];  // One segment, or its body and its tail.
  Peer inline_peers[kMaxInline];

  // Likewise the operands' shifts: those of the plain tensors, then those of the peers' messages.
  int num_tensor_shifts;
  bool has_peer_shifts;
  const int64_t* shifts;
  int64_t inline_shifts[kMaxInlineShifts];

  FP8COMM_DEVICE int64_t shift(int index) const {
    if (shifts != nullptr) return shifts[index];
    return inline_shifts[index];
  }

  FP8COMM_DEVICE IndexedPeer peer(int index) const {
    Peer peer;
    if (tilings != nullptr) {
      peer = peers[index];
    } else {
      peer = inline_peers[index];
    }
    if (has_peer_shifts) peer.packed_offset += shift(num_tensor_shifts + index);
    return {peer, index};
  }

  // From the plain tensor's start to where a peer's part of a segment counts its offsets from.
  FP8COMM_DEVICE int64_t plain_shift(const Tiling& tiling, const IndexedPeer& peer,
                                     int list_shift = 0) const {
    if (num_tensor_shifts == 0) return peer.tensor_offset;
    const Relocation to = relocations[tiling.segment];
    return peer.tensor_offset + shift(to.tensor + list_shift) + to.shift +
           peer_numbers[peer.index] * to.gain;
  }

  FP8COMM_DEVICE bool is_unchanged(const Tiling& tiling) const {
    if (flags_index == 0) return false;
    return operands.tensor[shift(flags_index) + relocations[tiling.segment].tensor] == 0;
  }

  FP8COMM_DEVICE Tiling tiling_of(uint32_t patch) const {
    if (tilings == nullptr) return inline_tilings[patch >= inline_tilings[1].first_patch];
    int first = 0;
#pragma unroll 1
    for (int count = num_segments; count > 1; count -= count / 2) {
      if (first_patches[first + count / 2] <= patch) first += count / 2;
    }
    return tilings[first];
  }

  // How many patches lie above this one in its segment, and how many to its left.
  FP8COMM_DEVICE uint2 locate(const Tiling& tiling, uint32_t patch) const {
    const uint32_t local = patch - tiling.first_patch, stack = local >> block.log_stack;
    const uint32_t down = stack < tiling.patches_across ? 0 : stack / tiling.patches_across;
    return {down << block.log_stack | (local & ((1 << block.log_stack) - 1)),
            stack - down * tiling.patches_across};
  }
};

FP8COMM_DEVICE int log_size(DType dtype) { return item_size(dtype) / 2; }

struct Patch {
  const Launch& launch;
  Tiling tiling;
  int64_t row;
  int64_t col;
  int rows;
  int cols;
  int steps;  // That hold any element. Patches that only pad the grid have none.

  FP8COMM_DEVICE Patch(const Launch& launch, uint32_t index)
      : launch(launch), tiling(launch.tiling_of(index)) {
    const int log_height = kLogSlots - tiling.log_width;
    const auto [down, across] = launch.locate(tiling, index);
    row = int64_t{down} << log_height;
    col = int64_t{across} << (tiling.log_width + kLogChunk);
    rows = clip(tiling.rows - row, 1 << log_height);
    cols = clip(tiling.cols - col, kChunk << tiling.log_width);
    const int slots = (rows - 1) * (1 << tiling.log_width) + (cols + kChunk - 1) / kChunk;
    steps = rows == 0 || cols == 0 ? 0 : (slots + kLanes - 1) / kLanes;
  }

  // The patch as if the plain tensor were one: what gives an element its index.
  FP8COMM_DEVICE Rect flat(int64_t shift) const {
    const int log_bytes = log_size(launch.codec.dtype);
    int64_t offset = tiling.tensor_offset + shift + row * tiling.row_stride + (col << log_bytes);
    Runs runs;
    if (tiling.run_gap != 0) {
      const int64_t run = static_cast<uint64_t>(row) / static_cast<uint64_t>(tiling.rows_per_run);
      offset += run * tiling.run_gap;
      // A patch is too short to tell a longer run from one of kSlots rows.
      const uint32_t length = clip(tiling.rows_per_run, kSlots);
      runs = {tiling.run_gap, length, length - clip((run + 1) * tiling.rows_per_run - row, kSlots)};
    }
    return elements(launch.operands.tensor + offset, tiling.row_stride, log_bytes, runs);
  }

  // In the plain tensor or, with the launch's `base_shift`, in its base.
  FP8COMM_DEVICE Rect plain(const IndexedPeer& peer, int list_shift = 0) const {
    return flat(launch.plain_shift(tiling, peer, list_shift));
  }

  // The residual has the plain tensor's indices, in a dtype of its own.
  FP8COMM_DEVICE Rect residual(const Peer& peer) const {
    const int from = log_size(launch.codec.dtype), to = log_size(launch.operands.residual_dtype);
    const auto convert = [&](int64_t bytes) { return (bytes >> from) * (1 << to); };
    const Rect source = flat(peer.tensor_offset);
    return elements(launch.operands.residual + convert(source.start - launch.operands.tensor),
                    convert(source.stride), to,
                    {convert(source.runs.gap), source.runs.length, source.runs.phase});
  }

  FP8COMM_DEVICE Rect sum() const {
    const int log_bytes = log_size(launch.operands.sum_dtype);
    const int64_t offset =
        tiling.sum_offset + ((tiling.sum_skip + row * tiling.cols + col) << log_bytes);
    return elements(launch.operands.sum + offset, tiling.cols << log_bytes, log_bytes);
  }

  template <Element kElement>
  FP8COMM_DEVICE Rect data(int64_t shift) const {
    uint8_t* const start = launch.operands.data + (tiling.data_offset + shift);
    const int64_t stride = tiling.data_stride;
    if (kElement == Element::kE2M1) {
      return {start + (row * stride + col / 2),
              stride,
              rows,
              (cols + 1) / 2,
              tiling.log_width + kLogChunk - 1,
              steps * kLanes * kChunk / 2,
              {}};
    }
    const int log_bytes = kElement == Element::kExact ? log_size(launch.codec.wire_dtype) : 0;
    return elements(start + (row * stride + (col << log_bytes)), stride, log_bytes);
  }

  // The scales of all blocks that the patch touches.
  FP8COMM_DEVICE Rect scales(int64_t shift) const {
    const int log_bytes = scale_bytes(launch.codec.rule) / 2;
    const int64_t offset = tiling.scale_offset + shift +
                           (row >> launch.block.log_rows) * tiling.scale_stride +
                           (col >> kLogChunk >> launch.block.log_chunks << log_bytes);
    const int down = ((rows - 1) >> tiling.block.log_height) + 1;
    const int width = (((cols - 1) >> kLogChunk >> tiling.block.log_width) + 1) << log_bytes;
    const int log_pitch = tiling.log_width - tiling.block.log_width + log_bytes;
    return {launch.operands.scales + offset,
            tiling.scale_stride,
            down,
            width,
            log_pitch,
            ((down - 1) << log_pitch) + width,
            {}};
  }

  // Which of those scales is a slot's.
  FP8COMM_DEVICE int scale_index(int slot) const {
    const BlockSlots& block = tiling.block;
    const int row = slot >> tiling.log_width, chunk = slot & ((1 << tiling.log_width) - 1);
    return (row >> block.log_height << (tiling.log_width - block.log_width)) +
           (chunk >> block.log_width);
  }

  FP8COMM_DEVICE float* tensor_amax(int64_t shift) const {
    return reinterpret_cast<float*>(launch.operands.amax + (tiling.amax_offset + shift));
  }

  FP8COMM_DEVICE bool starts_a_block() const {
    const auto starts = [](int64_t index, int log) { return index >> log << log == index; };
    return starts(row, launch.block.log_rows) && starts(col >> kLogChunk, launch.block.log_chunks);
  }

  FP8COMM_DEVICE bool in_large_group() const { return tiling.log_group > launch.log_warps; }

 private:
  static FP8COMM_DEVICE int clip(int64_t count, int most) {
    return count < 0 ? 0 : count > most ? most : static_cast<int>(count);
  }

  FP8COMM_DEVICE Rect elements(uint8_t* start, int64_t stride, int log_bytes,
                               Runs runs = {}) const {
    return {start,
            stride,
            rows,
            cols << log_bytes,
            tiling.log_width + kLogChunk + log_bytes,
            steps * kLanes * kChunk << log_bytes,
            runs};
  }
};

// What every general kernel starts from.
struct Work {
  int warp;
  Patch patch;
  Stage values;
  Stage spare;
  Stage packed;

  FP8COMM_DEVICE Work(const Launch& launch, int warp, uint32_t index)
      : warp(warp),
        patch(launch, index),
        values{warp * launch.stages.warp_bytes},
        spare(values + launch.stages.spare),
        packed(values + launch.stages.packed) {}
};

// Calls `run(peer)` for this thread block's peers. The grid's y axis counts them.
template <typename Run>
FP8COMM_DEVICE void for_each_peer(const Launch& launch, Run run) {
#pragma unroll 1
  for (int index = blockIdx.y; index < launch.num_peers; index += gridDim.y) {
    run(launch.peer(index));
  }
}

// Calls `run(Unit)` for this warp's patches: one, unless the launch is limited to some SMs.
template <typename Unit, typename Run>
FP8COMM_DEVICE void for_each_patch(const Launch& launch, Run run) {
  const int own_warp = warp();
#pragma unroll 1
  for (uint32_t block = blockIdx.x; block < launch.num_blocks; block += gridDim.x) {
    run(Unit(launch, own_warp, launch.first_patch + (block << launch.log_warps) + own_warp));
    __syncwarp();  // The next patch overwrites the stages.
  }
}

template <typename Unit, void (*kRun)(const Unit&, const IndexedPeer&)>
FP8COMM_DEVICE void for_each_peer_and_patch(const Launch& launch) {
  for_each_peer(launch, [&](const IndexedPeer& peer) {
    for_each_patch<Unit>(launch, [&](const Unit& unit) { kRun(unit, peer); });
  });
}

FP8COMM_DEVICE Staged stage_plain(const Work& work, const IndexedPeer& peer) {
  request(work.patch.plain(peer), work.values);
  await_requests();
  return {work.values, work.patch.launch.codec.dtype};
}

// Stages the values that get quantized: the plain tensor's, less a base or plus a residual.
template <bool kMayHaveResidual>
FP8COMM_DEVICE Staged stage_source(const Work& work, const IndexedPeer& peer) {
  const Patch& patch = work.patch;
  const Launch& launch = patch.launch;
  const bool has_residual = kMayHaveResidual && launch.operands.residual != nullptr;
  const bool has_base = launch.base_shift != 0;
  const Staged source = {work.values, has_residual ? DType::kFloat32 : launch.codec.dtype};
  // As a loop, it has one copy of `request`.
#pragma unroll 1
  for (int term = 0; term < 2; ++term) {
    const bool is_residual = has_residual && term == 1;
    const Staged staged = {has_residual || term == 1 ? work.spare : work.values,
                           is_residual ? launch.operands.residual_dtype : launch.codec.dtype};
    request(is_residual ? patch.residual(peer) : patch.plain(peer, term * launch.base_shift),
            staged.stage);
    if (has_base && term == 0) continue;  // Both are then in flight together.
    const float gain = is_residual ? *launch.operands.gain : -1.0f;
    const bool is_unchanged = launch.is_unchanged(patch.tiling);
    await_requests();
    if (!has_base && !has_residual) break;
#pragma unroll 1
    for (int step = 0; step < patch.steps; ++step) {
      Values values, before;
      read_values(staged, step, values);
      if (term == 1) {
        read_values(source, step, before);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          values[i] = is_unchanged ? 0.0f : before[i] + values[i] * gain;
        }
      }
      write_values(source, step, values);
    }
    __syncwarp();
  }
  return source;
}

}  // namespace fp8comm::cuda
