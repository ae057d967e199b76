// What the kernels for aligned segments share. A lane loads its chunks straight into registers, and
// the rule and the dtype are known when compiling.
#pragma once

#include <type_traits>

#include "codec/scales.h"
#include "cuda/codes.cuh"
#include "cuda/patch.cuh"

namespace fp8comm::cuda {

template <Rule kRule>
using StoredScale =
    std::conditional_t<scale_bytes(kRule) == 4, uint32_t,
                       std::conditional_t<scale_bytes(kRule) == 2, uint16_t, uint8_t>>;

// Where in one buffer a slot lies in each step.
struct Walk {
  uint8_t* first;
  uint32_t stride;

  FP8COMM_DEVICE uint8_t* operator[](uint32_t step) const {
    return first + uint64_t{step} * stride;
  }

  FP8COMM_DEVICE uint8_t* next() {
    uint8_t* const here = in_register(first);
    first = (*this)[1];
    return here;
  }
};

// A warp's patch. It is one row, or its rows have at most eight chunks. Either way, slots that are
// a multiple of eight apart lie evenly in memory.
class AlignedPatch {
 public:
  FP8COMM_DEVICE AlignedPatch(const Launch& launch, int warp, uint32_t index)
      : launch(launch),
        warp(warp),
        stage{warp * launch.stages.warp_bytes},
        tiling(launch.tiling_of(index)) {
    const auto [down, across] = launch.locate(tiling, index);
    corner_ = {down << (kLogSlots - tiling.log_width), across << tiling.log_width};
  }

  FP8COMM_DEVICE bool starts_the_segment() const { return (corner_.row | corner_.chunk) == 0; }

  // The slot that lies 8 * n after this one is in the segment if 8 * n is less than the result.
  FP8COMM_DEVICE int reach(int slot = lane()) const {
    const int rows = static_cast<int>(tiling.rows) - place(slot).row;
    const int chunks = tiling.chunks - place(slot).chunk;
    const int down = min(max(rows, 0), kSlots) << tiling.log_width;
    return tiling.log_width == kLogSlots || chunks <= 0 ? min(chunks, down) : down;
  }

  // As if the plain tensor were one: what gives an element its index.
  FP8COMM_DEVICE Walk flat(DType dtype, int64_t shift, int slot = lane()) const {
    return walk(launch.operands.tensor + (tiling.tensor_offset + shift), tiling.row_stride,
                kChunk * item_size(dtype), place(slot), tiling.plain_step);
  }

  template <DType kDType>
  FP8COMM_DEVICE Walk plain(const IndexedPeer& peer, int64_t shift = 0, int slot = lane()) const {
    return flat(kDType, launch.plain_shift(tiling, peer) + shift, slot);
  }

  FP8COMM_DEVICE Walk sum(int64_t shift, int slot) const {
    const uint32_t chunk_bytes = kChunk * launch.sum_size, row_stride = tiling.chunks * chunk_bytes;
    const uint32_t step = tiling.log_width == kLogSlots ? kLanes * chunk_bytes
                                                        : (kLanes >> tiling.log_width) * row_stride;
    return walk(launch.operands.sum + (tiling.sum_offset + shift), row_stride, chunk_bytes,
                place(slot), step);
  }

  template <Element kElement>
  FP8COMM_DEVICE Walk data(int64_t shift) const {
    return walk(launch.operands.data + (tiling.data_offset + shift), tiling.data_stride,
                sizeof(Codes<kElement>), place(lane()), tiling.data_step);
  }

  template <Rule kRule>
  FP8COMM_DEVICE Walk scales(int64_t shift) const {
    return walk(launch.operands.scales + (tiling.scale_offset + shift), tiling.scale_stride,
                sizeof(StoredScale<kRule>), block_of(place(lane())), tiling.scale_step);
  }

  FP8COMM_DEVICE const float* tensor_amax(int64_t shift) const {
    return reinterpret_cast<float*>(launch.operands.amax + (tiling.amax_offset + shift));
  }

  const Launch& launch;
  const int warp;
  const Stage stage;
  const Tiling tiling;

 private:
  struct Place {
    uint32_t row;
    uint32_t chunk;
  };

  FP8COMM_DEVICE Place place(int slot) const {
    return {corner_.row + (slot >> tiling.log_width),
            corner_.chunk + (slot & ((1 << tiling.log_width) - 1))};
  }

  // This shift gives 0 for counts of over 31, such as kLogWhole.
  FP8COMM_DEVICE Place block_of(Place place) const {
    return {__funnelshift_rc(place.row, 0, launch.block.log_rows),
            __funnelshift_rc(place.chunk, 0, launch.block.log_chunks)};
  }

  // A `row_stride` is cut short only if the segment has a single row.
  static FP8COMM_DEVICE Walk walk(uint8_t* start, uint32_t row_stride, uint32_t chunk_bytes,
                                  Place first, uint32_t step) {
    return {
        in_register(start + uint64_t{first.row} * row_stride + uint64_t{first.chunk} * chunk_bytes),
        step};
  }

  Place corner_;
};

template <int kWords>
FP8COMM_DEVICE void load_chunk(const uint8_t* from, uint32_t (&words)[kWords]) {
  if constexpr (kWords == 2) {
    const uint2 pair = *reinterpret_cast<const uint2*>(from);
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
}

}  // namespace fp8comm::cuda
