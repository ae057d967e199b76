// Aligned segments whose plain values are sums of several addends, as between the two levels of a
// sum across nodes. The addends' dtype is chosen at run time, so that one kernel serves all three.
#pragma once

#include "cuda/aligned_pack.cuh"
#include "cuda/aligned_unpack.cuh"

namespace fp8comm::cuda {

// Adds the addends' chunks from `first` on to `sums`, in order. The loads of a batch are in flight
// together, and smaller batches take the rest: masked loads would hold their registers for good.
template <DType kDType, int kBatch = 4>
FP8COMM_DEVICE void add_addends(const Launch& launch, const uint8_t* chunk, Values& sums,
                                int first = 0) {
#pragma unroll 1
  for (; first + kBatch <= launch.num_addends; first += kBatch) {
    Words<kDType> words[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_chunk(chunk + launch.addend(first + i), words[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Values values;
      widen<kDType>(words[i], values);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sums[j] += values[j];
    }
  }
  if constexpr (kBatch > 1) add_addends<kDType, kBatch / 2>(launch, chunk, sums, first);
}

FP8COMM_DEVICE void sum_addends(const Launch& launch, const uint8_t* chunk, Values& sums) {
#pragma unroll
  for (float& sum : sums) sum = -0.0f;  // -0 + x is always x.
  if (launch.codec.dtype == DType::kBFloat16) {
    add_addends<DType::kBFloat16>(launch, chunk, sums);
  } else if (launch.codec.dtype == DType::kFloat16) {
    add_addends<DType::kFloat16>(launch, chunk, sums);
  } else {
    add_addends<DType::kFloat32>(launch, chunk, sums);
  }
}

// A step at a time, so a block must lie within one. NaN and Inf go through its scale.
template <Element kElement, Rule kRule>
FP8COMM_DEVICE void pack_addends_patch(const AlignedPatch& patch, const IndexedPeer& peer) {
  static_assert(kElement == Element::kCubic);
  const Launch& launch = patch.launch;
  const Buffers& operands = launch.operands;
  const BlockSlots& block = patch.tiling.block;
  const int reach = patch.reach();
  const bool stochastic = operands.key != nullptr;
  // A table with several addends has no homes.
  Walk flat = patch.flat(launch.codec.dtype, peer.tensor_offset);
  Walk data = patch.data<kElement>(peer.packed_offset);
  Walk scales = patch.scales<kRule>(peer.packed_offset);
#pragma unroll 1
  for (int slots = 0; slots < kSlots; slots += kLanes) {
    const uint8_t* const chunk = flat.next();
    Values values = {};
    if (slots < reach) sum_addends(launch, chunk, values);
    const Scale scale = shared_scale<kElement>(kRule, launch.codec, block, make_finite(values),
                                               NvTensorScale{}, stochastic);
    Codes<kElement> codes;
    quantize_chunk<kElement>(values, scale.enc, stochastic, codes, [&] {
      return Seed{*operands.key,
                  static_cast<uint64_t>(chunk - operands.tensor) >> log_size(launch.codec.dtype)};
    });
    uint8_t *const codes_at = data.next(), *const scale_at = scales.next();
    if (slots < reach) store_codes(codes_at, codes);
    if (slots < reach && leads_block(block, 0))
      *reinterpret_cast<StoredScale<kRule>*>(scale_at) = scale.stored;
  }
}

template <Element kElement, Rule kRule>
__global__ void __launch_bounds__(threads_with(128), 1)
    pack_addends_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<AlignedPatch, pack_addends_patch<kElement, kRule>>(launch);
}

// In the place of `OwnChunk`: the sum of the addends' chunks.
struct OwnAddends {
  static FP8COMM_DEVICE Walk walk(const AlignedPatch& patch, const IndexedPeer& peer) {
    return patch.flat(patch.launch.codec.dtype, peer.tensor_offset);
  }

  FP8COMM_DEVICE void load(const Launch& launch, const uint8_t* chunk) {
    sum_addends(launch, chunk, sums);
  }

  FP8COMM_DEVICE void read(Values& values) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = sums[i];
  }

  Values sums;
};

template <Element kElement, Rule kRule>
__global__ void __launch_bounds__(threads_with(128), 1)
    reduce_addends_kernel(const __grid_constant__ Launch launch) {
  for_each_patch<AlignedPatch>(launch, [](const AlignedPatch& patch) {
    reduce_aligned_patch<kElement, kRule, OwnAddends>(patch);
  });
}

}  // namespace fp8comm::cuda
