// Plain values to codes and scales.
#pragma once

#include "cuda/amax.cuh"
#include "cuda/codes.cuh"
#include "cuda/stochastic.cuh"

namespace fp8comm::cuda {

template <Element kElement>
FP8COMM_DEVICE Scale block_scale(Rule rule, const Codec& codec, float amax, NvTensorScale tensor,
                                 bool stochastic) {
  if (kElement == Element::kCubic) return bf16_scale(amax);
  if (kElement != Element::kInt8 && rule == Rule::kMx) {
    return mx_scale(kElement, amax, codec.floor_scale);
  }
  if (kElement == Element::kE2M1) return nv_scale<DeviceE4M3>(amax, tensor, stochastic);
  return float_scale(kElement, amax, codec.pow2);
}

// The scale of a block, given this lane's part of it. Every lane must call it.
template <Element kElement>
FP8COMM_DEVICE Scale shared_scale(Rule rule, const Codec& codec, const BlockSlots& block,
                                  Survey own, NvTensorScale tensor, bool stochastic) {
  const Scale scale = block_scale<kElement>(rule, codec, max_over_lanes(own.amax, block.lane_bits),
                                            tensor, stochastic);
  if (is_fp8(kElement) || codec.zero_nonfinite || !__any_sync(kAllLanes, own.nonfinite))
    return scale;
  if (max_over_lanes(own.nonfinite != 0, block.lane_bits) == 0.0f) return scale;
  return {nan_scale(rule), scale.enc, from_bits(kNanBits)};
}

// The amax of a row or tile that a group of warps holds. Every warp of the block must call it.
FP8COMM_DEVICE float share_amax(const Launch& launch, int warp, int log_group, float lane_amax) {
  float* const amaxes = &Stage{launch.stages.warp_bytes << launch.log_warps}.word<float>(0);
  const float own = max_over_warp(lane_amax);
  __syncthreads();  // Other warps may still be reading those of the last turn.
  if (lane() == 0) amaxes[warp] = own;
  __syncthreads();
  return max_over_warp(amaxes[warp ^ (lane() & ((1 << log_group) - 1))]);
}

template <Element kElement>
FP8COMM_DEVICE void stage_scale(const Work& work, int slot, uint32_t stored) {
  const int index = work.patch.scale_index(slot);
  if (kElement == Element::kCubic) {
    work.packed.word<uint16_t>(index * sizeof(uint16_t)) = stored;
  } else if (work.patch.launch.codec.rule == Rule::kFloat) {
    work.packed.word<uint32_t>(index * sizeof(float)) = stored;
  } else {
    work.packed.unswizzled<uint8_t>(index) = stored;  // The swizzle spares the first 128 bytes.
  }
}

// Of the first element of a slot.
FP8COMM_DEVICE uint64_t element_index(const Launch& launch, const Rect& flat, int slot) {
  const int log_bytes = log_size(launch.codec.dtype), at = slot * kChunk << log_bytes;
  return (flat.find<uint8_t>(at) - launch.operands.tensor) >> log_bytes;
}

// Replaces a staged float32 chunk by what its codes lose.
template <typename Step>
FP8COMM_DEVICE void stage_loss(Staged source, Step step, const Values& decoded) {
  Values values;
  read_values(source, step, values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] -= decoded[i];
  write_values(source, step, values);
}

FP8COMM_DEVICE void flush_residual(const Work& work, Staged loss, const Peer& peer) {
  const Staged residual = {work.spare, work.patch.launch.operands.residual_dtype};
  // From this size on, a loss would round to Inf.
  const float too_large = residual.dtype == DType::kFloat32    ? from_bits(kInfBits)
                          : residual.dtype == DType::kBFloat16 ? 0x1.ffp127f
                                                               : 65520.0f;
  __syncwarp();
  rewrite(loss, residual, work.patch.steps, [&](Values& values) {
    change_each(values, [&](float value) { return fabsf(value) < too_large ? value : 0.0f; });
  });
  flush(work.patch.residual(peer), residual.stage);
}

// `kExtras` adds stochastic rounding and error feedback, which need more registers.
template <Element kElement, bool kExtras>
FP8COMM_DEVICE void pack_patch(const Work& work, const IndexedPeer& peer) {
  const Patch& patch = work.patch;
  const Launch& launch = patch.launch;
  const Codec& codec = launch.codec;
  const Buffers& operands = launch.operands;
  const bool stochastic = kExtras && operands.key != nullptr;
  const bool feedback = kExtras && operands.residual != nullptr;

  // Only FP8 has blocks that are larger than a patch. Their scale is known before the first step.
  const bool whole = is_fp8(kElement) && codec.block_rows == kWhole;
  const bool one_scale = whole || (is_fp8(kElement) && patch.tiling.log_group > 0);
  Staged source = {};
  float known = 0.0f;  // The amax that this patch cannot find by itself, or the static scale.
  if (patch.steps > 0) {
    if (whole && operands.scale != nullptr) {
      known = *operands.scale;
    } else if (whole || codec.rule == Rule::kNv) {
      known = *patch.tensor_amax(peer.packed_offset);
    } else if (one_scale && patch.in_large_group()) {
      known = *group_amax(patch, peer);
    }
    source = stage_source<kExtras>(work, peer);
  }
  if (is_fp8(kElement) && launch.shares_amax) {
    const int log_group = patch.in_large_group() ? 0 : patch.tiling.log_group;
    const Survey own = survey_steps(source, 0, log_group > 0 ? patch.steps : 0);
    known = fmaxf(known, share_amax(launch, work.warp, log_group, own.amax));
  }
  if (patch.steps == 0) return;

  Scale scale = {};
  NvTensorScale tensor = {};
  if (kElement == Element::kE2M1 && codec.rule == Rule::kNv) tensor = nv_tensor_scale(known);
  if (one_scale) {
    scale = operands.scale ? static_scale(known) : float_scale(kElement, known, codec.pow2);
    if (lane() == 0) stage_scale<kElement>(work, 0, scale.stored);
  }

  const BlockSlots& block = patch.tiling.block;
  const Rect flat = stochastic ? patch.flat(peer.tensor_offset) : Rect{};
  const uint64_t key = stochastic ? *operands.key : 0;
  float lane_amax = 0.0f;
#pragma unroll 1
  for (int step = 0; step < patch.steps; ++step) {
    const int slot = slot_at(step);
    Values values;
    read_values(source, step, values);
    const Survey chunk = make_finite(values);
    lane_amax = fmaxf(lane_amax, chunk.amax);

    if (!one_scale && (step & (block.steps - 1)) == 0) {
      const Survey own =
          survey_steps(source, step + 1, min(step + block.steps, patch.steps), chunk);
      scale = shared_scale<kElement>(codec.rule, codec, block, own, tensor, stochastic);
      if ((lane() & block.lane_bits) == 0) stage_scale<kElement>(work, slot, scale.stored);
    }

    Codes<kElement> codes;
    quantize_chunk<kElement>(values, scale.enc, stochastic, codes,
                             [&] { return Seed{key, element_index(launch, flat, slot)}; });
    if constexpr (is_fp8(kElement)) {
      if (chunk.nonfinite != 0 && !codec.zero_nonfinite) mark_fp8_nans(chunk.nonfinite, codes);
    }
    write_words(work.spare, step, codes);

    if (feedback) {
      decode_chunk<kElement>(codes, scale.dec, kFloatMax, values);
      stage_loss(source, step, values);
      if (chunk.nonfinite != 0) *operands.overflowed = 1;
    }
  }

  flush(patch.data<kElement>(peer.packed_offset), work.spare);
  // A large group's scale is written by a later launch: other warps still need the amax there.
  if (!one_scale || (patch.starts_a_block() && !patch.in_large_group())) {
    flush(patch.scales(peer.packed_offset), work.packed);
  }
  if (whole && operands.seen_amax != nullptr) raise_amax(operands.seen_amax, lane_amax);
  if (feedback) flush_residual(work, source, peer);
}

FP8COMM_DEVICE void pack_exact_patch(const Work& work, const IndexedPeer& peer) {
  if (work.patch.steps == 0) return;
  const Codec& codec = work.patch.launch.codec;
  const bool zeroes = codec.zero_nonfinite && codec.dtype != DType::kBytes;

  Staged staged = stage_plain(work, peer);
  if (staged.dtype != codec.wire_dtype || zeroes) {
    const Staged wire = {work.spare, codec.wire_dtype};
    rewrite(staged, wire, work.patch.steps, [&](Values& values) {
      if (zeroes) make_finite(values);
    });
    staged = wire;
  }
  flush(work.patch.data<Element::kExact>(peer.packed_offset), staged.stage);
}

template <Element kElement, bool kExtras>
__global__ void __launch_bounds__(threads_with(kExtras ? 128 : 96))
    pack_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, pack_patch<kElement, kExtras>>(launch);
}

__global__ void __launch_bounds__(threads_with(64))
    pack_exact_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, pack_exact_patch>(launch);
}

}  // namespace fp8comm::cuda
