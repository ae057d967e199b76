// The largest finite magnitude of a segment, or of a block too large for one thread block.
#pragma once

#include "codec/scales.h"
#include "cuda/patch.cuh"

namespace fp8comm::cuda {

// Magnitudes order as their bits do. Few warps hold a new record, and looking first keeps the
// others from queueing at one address; a stale look only costs an atomic.
FP8COMM_DEVICE void raise_amax(float* slot, float lane_amax) {
  const int bits = to_bits(max_over_warp(lane_amax));
  int* const record = reinterpret_cast<int*>(slot);
  if (lane() == 0 && bits > *record) atomicMax(record, bits);
}

// A large group's amax is collected where its scale will be.
FP8COMM_DEVICE float* group_amax(const Patch& patch, const Peer& peer) {
  return reinterpret_cast<float*>(patch.scales(peer.packed_offset).start);
}

// Where this launch collects a patch's amax; null if nowhere.
FP8COMM_DEVICE float* amax_slot(const Patch& patch, const Peer& peer) {
  if (patch.steps == 0) return nullptr;
  if (!patch.launch.large_groups) return patch.tensor_amax(peer.packed_offset);
  return patch.in_large_group() ? group_amax(patch, peer) : nullptr;
}

FP8COMM_DEVICE void amax_patch(const Work& work, const IndexedPeer& peer) {
  float* const slot = amax_slot(work.patch, peer);
  if (slot == nullptr) return;
  const Staged source = stage_source<true>(work, peer);
  raise_amax(slot, survey_steps(source, 0, work.patch.steps).amax);
}

__global__ void __launch_bounds__(threads_with(80))
    amax_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, amax_patch>(launch);
}

enum class Visit { kClear, kTurnIntoScale };

// Of each slot's patches, the first acts.
template <Visit kVisit>
FP8COMM_DEVICE void visit_slot(const Patch& patch, const Peer& peer) {
  const Codec& codec = patch.launch.codec;
  float* const slot = amax_slot(patch, peer);
  const bool first =
      patch.launch.large_groups ? patch.starts_a_block() : (patch.row | patch.col) == 0;
  if (slot == nullptr || !first) return;
  *slot = kVisit == Visit::kClear ? 0.0f : float_scale(codec.element, *slot, codec.pow2).dec;
}

// One thread per patch.
template <Visit kVisit>
__global__ void visit_slots_kernel(const __grid_constant__ Launch launch) {
  for_each_peer(launch, [&](const Peer& peer) {
    for (uint32_t block = blockIdx.x; block < launch.num_blocks; block += gridDim.x) {
      visit_slot<kVisit>({launch, launch.first_patch + block * blockDim.x + threadIdx.x}, peer);
    }
  });
}

}  // namespace fp8comm::cuda
