// Codes and scales to plain values, of one peer each or summed over all, for aligned segments.
#pragma once

#include "cuda/aligned.cuh"
#include "cuda/unpack.cuh"

namespace fp8comm::cuda {

// Writes values a step at a time. They pass through the stage, so that adjacent lanes write
// adjacent vectors and no store leaves a sector half full.
class Output {
 public:
  // `find(shift, slot, slots)` is a `Walk` through the destination.
  template <typename Find>
  FP8COMM_DEVICE Output(const AlignedPatch& patch, DType dtype, int size, Find find)
      : stage_{patch.stage, dtype}, size_(size) {
    const int log_vectors = size >> 1;  // Of a chunk.
    const int slot = lane() >> log_vectors;
    walk_ = find((lane() - (slot << log_vectors)) * kVector, slot);
    walk_.stride >>= log_vectors;
    reach_ = patch.reach(slot);
  }

  FP8COMM_DEVICE void stage(const Values& values) const { write_values(stage_, 0, values); }

  // Ends a step. Every lane must call it.
  FP8COMM_DEVICE void flush() {
    __syncwarp();
    if (size_ == 4) {
      flush_rounds<4>();
    } else {
      flush_rounds<2>();
    }
    reach_ -= kLanes;
    __syncwarp();
  }

 private:
  template <int kRounds>
  FP8COMM_DEVICE void flush_rounds() {
    constexpr int kRoundSlots = kLanes / kRounds;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint4 vector = (stage_.stage + round * kRound).word<uint4>(lane() * kVector);
      uint4* const place = reinterpret_cast<uint4*>(walk_.next());
      if (round * kRoundSlots < reach_) *place = vector;
    }
  }

  Staged stage_;
  int size_;
  Walk walk_;
  int reach_;
};

// A chunk's codes and scale, in registers.
template <Element kElement, Rule kRule>
struct PackedChunk {
  using Stored = StoredScale<kRule>;

  FP8COMM_DEVICE void load(const uint8_t* data, const uint8_t* scale) {
    load_chunk(data, codes);
    stored = *reinterpret_cast<const Stored*>(scale);
  }

  FP8COMM_DEVICE float dec(float from_block) const {
    if (kRule == Rule::kNv) return nv_dec<DeviceE4M3>(stored, {0.0f, from_block});
    if (kRule == Rule::kBf16) return bf16_dec(stored);
    return kRule == Rule::kMx ? device_mx_dec(stored) : from_bits(stored);
  }

  Codes<kElement> codes;
  uint32_t stored;
};

template <Rule kRule>
FP8COMM_DEVICE float read_from_block(const AlignedPatch& patch, const Peer& peer) {
  if (kRule != Rule::kNv) return 0.0f;
  return nv_tensor_scale(*patch.tensor_amax(peer.packed_offset)).from_block;
}

template <Element kElement, Rule kRule, DType kDType>
FP8COMM_DEVICE void unpack_aligned_patch(const AlignedPatch& patch, const IndexedPeer& peer) {
  const int reach = patch.reach();
  const Walk data = patch.data<kElement>(peer.packed_offset);
  const Walk scales = patch.scales<kRule>(peer.packed_offset);
  PackedChunk<kElement, kRule> chunks[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step * kLanes < reach) chunks[step].load(data[step], scales[step]);
  }
  Output output(patch, kDType, item_size(kDType),
                [&](auto... from) { return patch.plain<kDType>(peer, from...); });
  const float from_block = read_from_block<kRule>(patch, peer);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Values values;
    decode_chunk<kElement>(chunks[step].codes, chunks[step].dec(from_block), largest_finite(kDType),
                           values);
    output.stage(values);
    output.flush();
  }
}

template <Element kElement, Rule kRule, DType kDType>
__global__ void __launch_bounds__(threads_with(64))
    unpack_aligned_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<AlignedPatch, unpack_aligned_patch<kElement, kRule, kDType>>(launch);
}

// What a warp works out once for each peer of a sum, and keeps in shared memory.
struct alignas(16) Term {
  int64_t packed_offset;
  float from_block;
  float widening_from_block;  // Times `widening_loss`.
};

FP8COMM_DEVICE Term& term_of(const AlignedPatch& patch, int peer) {
  return (patch.stage + patch.launch.stages.packed).unswizzled<Term>(peer * sizeof(Term));
}

// How a sum learns that a term needs no clamp.
enum class Ordinary { kIfItsScaleIs, kAlways, kNever };

template <Ordinary kOrdinary, Element kElement, Rule kRule>
FP8COMM_DEVICE void add_decoded(const PackedChunk<kElement, kRule>& chunk, const Term& term,
                                Values& sums) {
  const float loss = widening_loss<kElement>();
  const float dec = chunk.dec(kRule == Rule::kNv ? term.from_block : 0.0f);
  const float factor =
      kOrdinary == Ordinary::kAlways ? chunk.dec(term.widening_from_block) : dec * loss;
  Values values;
  widen_chunk<kElement>(chunk.codes, values);
  if (kOrdinary == Ordinary::kIfItsScaleIs ? is_ordinary<kElement>(dec, kFloatMax)
                                           : kOrdinary == Ordinary::kAlways) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      // A code times a power of two is exact, so fusing changes no bit.
      sums[i] =
          kRule == Rule::kMx ? fmaf(values[i], factor, sums[i]) : values[i] * factor + sums[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[i] += clamp_or_nan(values[i] * loss * dec, kFloatMax);
  }
}

// One chunk of every term of a sum.
struct Sources {
  const uint8_t* own;
  const uint8_t* data;
  const uint8_t* scale;
};

// Adds them in the peers' order, with the loads of a batch in flight together. A batch ends before
// the own chunk, so that only its start needs the code for that.
template <Element kElement, Rule kRule, DType kDType, Ordinary kOrdinary>
FP8COMM_DEVICE void add_terms(const AlignedPatch& patch, const Sources& sources, Values& sums) {
  constexpr int kBatch = kOrdinary == Ordinary::kNever ? 1 : kOrdinary == Ordinary::kAlways ? 8 : 4;
  const Launch& launch = patch.launch;
  Words<kDType> own;
  if (launch.own_peer >= 0) load_chunk(sources.own, own);
#pragma unroll
  for (float& sum : sums) sum = -0.0f;  // -0 + x is always x.
  int first = 0;
#pragma unroll 1
  do {
    const bool follows_own = first == launch.own_peer;
    first += follows_own;
    const int count = (first < launch.own_peer ? launch.own_peer : launch.num_peers) - first;
    PackedChunk<kElement, kRule> chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i == 4 && i >= count) break;  // Fewer loads are cheaper to mask than to jump over.
      if (i >= count) continue;
      const int64_t shift = term_of(patch, first + i).packed_offset;
      chunks[i].load(sources.data + shift, sources.scale + shift);
    }
    if (follows_own) {
      Values values;
      widen<kDType>(own, values);
      if (launch.codec.zero_nonfinite) make_finite(values);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] += values[i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= count) break;
      add_decoded<kOrdinary>(chunks[i], term_of(patch, first + i), sums);
    }
    first += min(count, kBatch);
  } while (first < launch.num_peers);
}

// Peers are the inner loop, so only one chunk's sums take registers.
template <Element kElement, Rule kRule, DType kDType, Ordinary kOrdinary>
FP8COMM_DEVICE void reduce_steps(const AlignedPatch& patch) {
  const Launch& launch = patch.launch;
  const int reach = patch.reach();
  Walk own = {};
  if (launch.own_peer >= 0) own = patch.plain<kDType>(launch.peer(launch.own_peer));
  Walk data = patch.data<kElement>(0), scales = patch.scales<kRule>(0);
  Output output(patch, launch.operands.sum_dtype, launch.sum_size,
                [&](auto... from) { return patch.sum(from...); });
#pragma unroll 1
  for (int slots = 0; slots < kSlots; slots += kLanes) {
    const Sources sources = {own.next(), data.next(), scales.next()};
    if (slots < reach) {
      Values sums;
      add_terms<kElement, kRule, kDType, kOrdinary>(patch, sources, sums);
      scale_sums(launch.operands, sums);
      output.stage(sums);
    }
    output.flush();
  }
}

template <Element kElement, Rule kRule, DType kDType>
FP8COMM_DEVICE void reduce_aligned_patch(const AlignedPatch& patch) {
  const Launch& launch = patch.launch;
  bool has_extreme_amax = false;
#pragma unroll 1
  for (int index = lane(); index < launch.num_peers; index += kLanes) {
    if (index == launch.own_peer) continue;
    const Peer peer = launch.peer(index);
    const float from_block = read_from_block<kRule>(patch, peer);
    const float widening = from_block * widening_loss<kElement>();
    term_of(patch, index) = {peer.packed_offset, from_block, widening};
    // Otherwise no block's `dec` is subnormal, so the loss can go in first, and none is too large.
    has_extreme_amax |=
        !(from_block >= 0x1p-117f && is_ordinary<kElement>(448.0f * from_block, kFloatMax));
  }
  __syncwarp();
  if constexpr (kRule != Rule::kNv) {
    reduce_steps<kElement, kRule, kDType, Ordinary::kIfItsScaleIs>(patch);
  } else if (__any_sync(kAllLanes, has_extreme_amax)) {
    reduce_steps<kElement, kRule, kDType, Ordinary::kNever>(patch);
  } else {
    reduce_steps<kElement, kRule, kDType, Ordinary::kAlways>(patch);
  }
}

template <Element kElement, Rule kRule, DType kDType>
__global__ void __launch_bounds__(threads_with(kDType == DType::kFloat32 || kRule == Rule::kNv
                                                   ? 128
                                                   : 96))
    reduce_aligned_kernel(const __grid_constant__ Launch launch) {
  for_each_patch<AlignedPatch>(launch, [](const AlignedPatch& patch) {
    reduce_aligned_patch<kElement, kRule, kDType>(patch);
  });
}

}  // namespace fp8comm::cuda
