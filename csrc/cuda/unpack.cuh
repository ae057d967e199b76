// Codes and scales to plain values, of one peer each or summed over all.
#pragma once

#include "codec/scales.h"
#include "cuda/codes.cuh"
#include "cuda/patch.cuh"

namespace fp8comm::cuda {

constexpr int kLogHeavyWarps = 2;  // For kernels whose warps hold a whole patch in registers.
constexpr int kReduceDepth = 4;    // Peers whose bytes are staged or on their way.

// One peer's packed patch in a stage: scales, then codes.
template <Element kElement>
class PackedStage {
 public:
  using Step = int;

  static FP8COMM_DEVICE int steps(const Patch& patch) { return patch.steps; }

  FP8COMM_DEVICE PackedStage(const Patch& patch, Stage stage) : patch_(patch), stage_(stage) {}

  FP8COMM_DEVICE void request(const Peer& peer) const {
    cuda::request(patch_.data<kElement>(peer.packed_offset), codes());
    if (kElement == Element::kExact) return;
    if (is_nv() && lane() == 0) {
      __pipeline_memcpy_async(tensor_amax(), patch_.tensor_amax(peer.packed_offset), sizeof(float));
    }
    cuda::request(patch_.scales(peer.packed_offset), stage_);
  }

  // Call once the bytes have arrived, before `decode`.
  FP8COMM_DEVICE void open() {
    if (is_nv()) tensor_ = nv_tensor_scale(*tensor_amax());
  }

  // Under `exact` there is no limit: the values are as they were sent.
  FP8COMM_DEVICE void decode(int step, float limit, Values& values) const {
    if constexpr (kElement == Element::kExact) {
      read_values({codes(), patch_.launch.codec.wire_dtype}, step, values);
    } else {
      Codes<kElement> words;
      read_words(codes(), step, words);
      decode_chunk<kElement>(words, dec(patch_.scale_index(slot_at(step))), limit, values);
    }
  }

  FP8COMM_DEVICE Stage codes() const { return stage_ + kScaleStageBytes; }

 private:
  FP8COMM_DEVICE bool is_nv() const {
    return kElement == Element::kE2M1 && patch_.launch.codec.rule == Rule::kNv;
  }

  // NVFP4's one-byte scales leave room for it.
  FP8COMM_DEVICE float* tensor_amax() const { return &stage_.word<float>(kSlots); }

  // The swizzle spares the first 128 bytes, which hold all one-byte scales.
  FP8COMM_DEVICE float dec(int index) const {
    if (kElement == Element::kCubic)
      return bf16_dec(stage_.word<uint16_t>(index * sizeof(uint16_t)));
    if (is_nv()) return nv_dec<DeviceE4M3>(stage_.unswizzled<uint8_t>(index), tensor_);
    if (kElement == Element::kE2M1 || patch_.launch.codec.rule == Rule::kMx) {
      return device_mx_dec(stage_.unswizzled<uint8_t>(index));
    }
    return stage_.word<float>(index * sizeof(float));
  }

  const Patch& patch_;
  Stage stage_;
  NvTensorScale tensor_ = {};
};

// Starts to stage the base that decoded values are added to, if there is one.
FP8COMM_DEVICE void request_base(const Work& work, const IndexedPeer& peer) {
  const int shift = work.patch.launch.base_shift;
  if (shift != 0) request(work.patch.plain(peer, shift), work.spare);
}

// Adds that base to the decoded values, once every lane has staged its part of them.
FP8COMM_DEVICE void add_base(const Work& work) {
  const Launch& launch = work.patch.launch;
  if (launch.base_shift == 0) return;
  const Staged sums = {work.values, launch.codec.dtype};
  __syncwarp();
#pragma unroll 1
  for (int step = 0; step < work.patch.steps; ++step) {
    Values values, base;
    read_values(sums, step, values);
    read_values({work.spare, sums.dtype}, step, base);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] += base[i];
    write_values(sums, step, values);
  }
}

// Writes a stage to the plain tensor, and to any base.
FP8COMM_DEVICE void flush_plain(const Work& work, const IndexedPeer& peer, Stage stage) {
  const int base_shift = work.patch.launch.base_shift;
#pragma unroll 1
  for (int shift = 0;; shift = base_shift) {
    flush(work.patch.plain(peer, shift), stage);
    if (shift == base_shift) return;
  }
}

template <Element kElement>
FP8COMM_DEVICE void unpack_patch(const Work& work, const IndexedPeer& peer) {
  if (work.patch.steps == 0) return;
  PackedStage<kElement> packed(work.patch, work.packed);
  packed.request(peer);
  if (kElement != Element::kExact) request_base(work, peer);
  await_requests();
  packed.open();

  const Codec& codec = work.patch.launch.codec;
  const bool copies = kElement == Element::kExact && codec.dtype == codec.wire_dtype;
  const float limit = largest_finite(codec.dtype);
#pragma unroll 1
  for (int step = 0; step < (copies ? 0 : work.patch.steps); ++step) {
    Values values;
    packed.decode(step, limit, values);
    if (kElement == Element::kExact) {
      change_each(values, [&](float x) { return is_finite(x) ? clamp(x, limit) : x; });
    }
    write_values({work.values, codec.dtype}, step, values);
  }
  if (kElement != Element::kExact) add_base(work);
  flush_plain(work, peer, copies ? packed.codes() : work.values);
}

template <Element kElement>
__global__ void __launch_bounds__(threads_with(80))
    unpack_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, unpack_patch<kElement>>(launch);
}

// Adds `read(step, values)` to each step's sums.
template <typename Read>
FP8COMM_DEVICE void accumulate(Values (&sums)[kSteps], int steps, Read read) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step >= steps) break;
    Values values;
    read(step, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[step][i] += values[i];
  }
}

FP8COMM_DEVICE void scale_sums(const Buffers& operands, Values& sums) {
  const float factor = operands.factor, divisor = operands.divisor;
  if (factor != 1.0f) change_each(sums, [&](float sum) { return sum * factor; });
  // Dividing by a power of two is multiplying by its reciprocal, at an eighth of the cost.
  if ((to_bits(divisor) & kMantissaBits) == 0 && divisor >= 1.0f && divisor <= 0x1p126f) {
    const float reciprocal = from_bits(2 * to_bits(1.0f) - to_bits(divisor));
    change_each(sums, [&](float sum) { return sum * reciprocal; });
  } else {
    change_each(sums, [&](float sum) { return sum / divisor; });
  }
}

// Takes over the warp's whole share of shared memory: float32 sums first, rounded ones after them.
template <typename Step>
FP8COMM_DEVICE void flush_sums(const Work& work, const Values (&sums)[kSteps]) {
  const Buffers& operands = work.patch.launch.operands;
  const Staged exact = {work.values, DType::kFloat32};
  const int rounded_at = operands.sum_dtype == DType::kFloat32 ? 0 : kPatchElements * sizeof(float);
  const Staged rounded = {work.values + rounded_at, operands.sum_dtype};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) write_values(exact, Step{step}, sums[step]);
  __syncwarp();

  rewrite(exact, rounded, work.patch.steps, [&](Values& sums) { scale_sums(operands, sums); });
  flush(work.patch.sum(), rounded.stage);
}

template <typename Packed>
FP8COMM_DEVICE void reduce_patch(const Work& work) {
  using Step = typename Packed::Step;
  const Patch& patch = work.patch;
  const Launch& launch = patch.launch;
  if (patch.steps == 0) return;
  const auto stage_of = [&](uint32_t peer) {
    return Packed(patch, work.packed + peer % kReduceDepth * launch.stages.packed_bytes);
  };
  const auto request_peer = [&](int index) {
    if (index < launch.num_peers && index != launch.own_peer) {
      stage_of(index).request(launch.peer(index));
    }
  };

  // The own piece travels with the first peers', and waits in its stage for its turn.
#pragma unroll 1
  for (int index = 0; index < kReduceDepth - 1; ++index) {
    request_peer(index);
    __pipeline_commit();
  }
  Staged own = {};
  if (launch.own_peer >= 0) {
    own = stage_plain(work, launch.peer(launch.own_peer));
    if (launch.codec.zero_nonfinite) {
      rewrite(own, own, patch.steps, [](Values& values) { make_finite(values); });
      __syncwarp();
    }
  }

  const int steps = Packed::steps(patch);
  Values sums[kSteps];
#pragma unroll
  for (Values& step : sums) {
#pragma unroll
    for (float& sum : step) sum = -0.0f;  // -0 + x is always x.
  }
#pragma unroll 1
  for (int index = 0; index < launch.num_peers; ++index) {
    request_peer(index + kReduceDepth - 1);
    await_requests<kReduceDepth - 1>();
    if (index == launch.own_peer) {
      accumulate(sums, steps,
                 [&](int step, Values& values) { read_values(own, Step{step}, values); });
    } else if (steps > 0) {
      Packed packed = stage_of(index);
      packed.open();
      accumulate(sums, steps,
                 [&](int step, Values& values) { packed.decode(step, kFloatMax, values); });
    }
    __syncwarp();  // The next request overwrites this stage.
  }
  flush_sums<Step>(work, sums);
}

template <Element kElement>
__global__ void __launch_bounds__(kLanes << kLogHeavyWarps, 3)
    reduce_kernel(const __grid_constant__ Launch launch) {
  for_each_patch<Work>(launch, [](const Work& work) { reduce_patch<PackedStage<kElement>>(work); });
}

}  // namespace fp8comm::cuda
