// Plain values to codes and scales, for aligned segments.
#pragma once

#include "cuda/aligned.cuh"
#include "cuda/pack.cuh"

namespace fp8comm::cuda {

template <int kWords>
FP8COMM_DEVICE void store_codes(uint8_t* to, const uint32_t (&codes)[kWords]) {
  if constexpr (kWords == 2) {
    *reinterpret_cast<uint2*>(to) = {codes[0], codes[1]};
  } else {
    *reinterpret_cast<uint4*>(to) = {codes[0], codes[1], codes[2], codes[3]};
  }
}

template <typename Pair, int kWords>
FP8COMM_DEVICE Pair largest_pair(const uint32_t (&words)[kWords]) {
  Pair most = __habs2(bit_cast<Pair>(words[0]));
#pragma unroll
  for (int i = 1; i < kWords; ++i) most = __hmax2_nan(most, __habs2(bit_cast<Pair>(words[i])));
  return most;
}

// A chunk's largest magnitude, which is not finite if an element is not.
template <DType kDType>
FP8COMM_DEVICE float largest_magnitude(const Words<kDType>& words) {
  if constexpr (kDType == DType::kFloat32) {
    float most = fabsf(from_bits(words[0]));
#pragma unroll
    for (int i = 1; i < kChunk; ++i) most = max_or_nan(most, fabsf(from_bits(words[i])));
    return most;
  } else {
    using Pair = std::conditional_t<kDType == DType::kFloat16, __half2, __nv_bfloat162>;
    const Pair most = largest_pair<Pair>(words);
    return __high2float(__hmax2_nan(most, __lowhigh2highlow(most)));
  }
}

// Sets what is not finite to +0, and returns a bit for each such element.
template <DType kDType>
FP8COMM_DEVICE uint32_t zero_nonfinite(Words<kDType>& words) {
  constexpr int kBits = 8 * item_size(kDType), kPerWord = 32 / kBits;
  constexpr uint32_t kExponent = kDType == DType::kFloat32   ? kInfBits
                                 : kDType == DType::kFloat16 ? 0x7C00
                                                             : 0x7F80;
  uint32_t found = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int shift = i % kPerWord * kBits;
    if ((~words[i / kPerWord] & kExponent << shift) != 0) continue;
    words[i / kPerWord] &= ~(~0u >> (32 - kBits) << shift);
    found |= 1u << i;
  }
  return found;
}

// Raises each step's value to the largest in its block, which spans one step or all four.
FP8COMM_DEVICE void spread_over_blocks(const BlockSlots& block, float (&values)[kSteps]) {
  if (block.steps > 1) {
    const float most = fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
#pragma unroll
    for (float& value : values) value = most;
  }
#pragma unroll 1
  for (int bits = block.lane_bits; bits != 0; bits &= bits - 1) {
#pragma unroll
    for (float& value : values)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bits & -bits));
  }
}

// Whether this lane's chunk is the one to write its block's scale.
FP8COMM_DEVICE bool leads_block(const BlockSlots& block, int step) {
  return (lane() & block.lane_bits) == 0 && (step == 0 || block.steps == 1);
}

// Overwrites what was written for zeros that stood in for NaN and Inf, given a bit for each.
template <Element kElement, Rule kRule>
FP8COMM_DEVICE void mark_nonfinite(const AlignedPatch& patch, const Walk& data, const Walk& scales,
                                   uint64_t elements) {
  if constexpr (is_fp8(kElement)) {
#pragma unroll 1
    for (; elements != 0; elements &= elements - 1) {
      const int element = __ffsll(elements) - 1;
      data[element / kChunk][element % kChunk] = kFp8Nan;
    }
  } else {
    const BlockSlots& block = patch.tiling.block;
#pragma unroll 1
    for (int step = 0; step < kSteps; step += block.steps) {
      const uint64_t own = elements >> step * kChunk << (kSteps - block.steps) * kChunk;
      if (max_over_lanes(own != 0, block.lane_bits) == 0.0f || !leads_block(block, step)) continue;
      *reinterpret_cast<StoredScale<kRule>*>(scales[step]) = nan_scale(kRule);
    }
  }
}

// A lane's chunks in all steps. Those outside the segment, and NaN and Inf, are zeros.
template <DType kDType>
struct PlainChunks {
  FP8COMM_DEVICE PlainChunks(const Walk& plain, int reach) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step * kLanes < reach) load_chunk(plain[step], words[step]);
    }
  }

  // Every lane must call it.
  FP8COMM_DEVICE void survey() {
    measure();
    warp_has_nonfinite = __any_sync(kAllLanes, !(lane_amax <= kFloatMax));
    if (!warp_has_nonfinite) return;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      nonfinite |= uint64_t{zero_nonfinite<kDType>(words[step])} << step * kChunk;
    }
    measure();
  }

  // Makes the next step the first. Registers cannot be indexed in a loop that is not unrolled.
  FP8COMM_DEVICE void advance() {
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      amax[step - 1] = amax[step];
#pragma unroll
      for (size_t i = 0; i < sizeof(Words<kDType>) / sizeof(uint32_t); ++i)
        words[step - 1][i] = words[step][i];
    }
  }

  Words<kDType> words[kSteps] = {};
  float amax[kSteps];
  float lane_amax;
  uint64_t nonfinite = 0;  // A bit for each element.
  bool warp_has_nonfinite;

 private:
  FP8COMM_DEVICE void measure() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      amax[step] = largest_magnitude<kDType>(words[step]);
      lane_amax = step == 0 ? amax[0] : max_or_nan(amax[step], lane_amax);
    }
  }
};

template <Element kElement, Rule kRule, DType kDType, bool kStochastic>
FP8COMM_DEVICE void pack_aligned_patch(const AlignedPatch& patch, const IndexedPeer& peer) {
  const Launch& launch = patch.launch;
  const Codec& codec = launch.codec;
  const Buffers& operands = launch.operands;
  const BlockSlots& block = patch.tiling.block;
  const int reach = patch.reach();
  PlainChunks<kDType> chunks(patch.plain<kDType>(peer), reach);

  // Only FP8 with float scales has blocks that are larger than a patch.
  constexpr bool kLargeBlocks = is_fp8(kElement) && kRule == Rule::kFloat;
  const bool whole = kLargeBlocks && codec.block_rows == kWhole;
  const int log_group = kLargeBlocks ? patch.tiling.log_group : 0;
  const float* const given_scale = whole ? operands.scale : nullptr;
  float known = 0.0f;  // The amax that this patch cannot find by itself, or the static scale.
  if (whole || kRule == Rule::kNv)
    known = *(given_scale ? given_scale : patch.tensor_amax(peer.packed_offset));
  const uint64_t key = kStochastic ? *operands.key : 0;

  chunks.survey();
  if (whole && operands.seen_amax != nullptr) raise_amax(operands.seen_amax, chunks.lane_amax);
  if (kLargeBlocks && launch.shares_amax)
    known = share_amax(launch, patch.warp, log_group, chunks.lane_amax);
  if (whole || log_group > 0) {
    chunks.amax[0] = known;
  } else {
    spread_over_blocks(block, chunks.amax);
  }

  const NvTensorScale tensor = kRule == Rule::kNv ? nv_tensor_scale(known) : NvTensorScale{};
  const Walk data = patch.data<kElement>(peer.packed_offset);
  const Walk scales = patch.scales<kRule>(peer.packed_offset);
  const Walk flat = kStochastic ? patch.flat(kDType, peer.tensor_offset) : Walk{};
  const bool writes_scales =
      whole ? patch.starts_the_segment() : patch.warp % (1 << log_group) == 0;
  Scale scale = {};
#pragma unroll(kStochastic ? 1 : kSteps)
  for (int step = 0; step < kSteps; ++step, chunks.advance()) {
    if (given_scale != nullptr) {
      if (step == 0) scale = static_scale(known);
    } else if (!kLargeBlocks || step == 0 || block.steps == 1) {
      scale = block_scale<kElement>(kRule, codec, chunks.amax[0], tensor, kStochastic);
    }
    Values values;
    widen<kDType>(chunks.words[0], values);
    Codes<kElement> codes;
    quantize_chunk<kElement>(values, scale.enc, kStochastic, codes, [&] {
      return Seed{key, static_cast<uint64_t>((flat[step] - operands.tensor) >> log_size(kDType))};
    });

    if (step * kLanes < reach) store_codes(data[step], codes);
    if (step * kLanes < reach && writes_scales && leads_block(block, step)) {
      *reinterpret_cast<StoredScale<kRule>*>(scales[step]) = scale.stored;
    }
  }
  if (chunks.warp_has_nonfinite && !codec.zero_nonfinite)
    mark_nonfinite<kElement, kRule>(patch, data, scales, chunks.nonfinite);
}

template <Element kElement, Rule kRule, DType kDType, bool kStochastic>
__global__ void __launch_bounds__(threads_with(kDType == DType::kFloat32 || kStochastic ? 128 : 80))
    pack_aligned_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<AlignedPatch, pack_aligned_patch<kElement, kRule, kDType, kStochastic>>(
      launch);
}

}  // namespace fp8comm::cuda
