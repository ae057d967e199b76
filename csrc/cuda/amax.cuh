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

__global__ void __launch_bounds__(kLanes << kLogMaxWarps, 2)
    amax_kernel(const __grid_constant__ Launch launch) {
  if (peer_index() >= launch.num_peers) return;
  const Peer peer = launch.peer(peer_index());
  const Work work(launch);
  float* const slot = amax_slot(work.patch, peer);
  if (slot == nullptr) return;
  const Staged source = stage_plain<true>(work, peer.tensor_offset);
  raise_amax(slot, survey_steps(source, 0, work.patch.steps).amax);
}

enum class Visit { kClear, kTurnIntoScale };

// One thread per patch, of which each slot's first acts.
template <Visit kVisit>
__global__ void visit_slots_kernel(const __grid_constant__ Launch launch) {
  if (peer_index() >= launch.num_peers) return;
  const Patch patch(launch, blockIdx.x * blockDim.x + threadIdx.x);
  float* const slot = amax_slot(patch, launch.peer(peer_index()));
  const bool first = launch.large_groups ? patch.starts_a_block() : (patch.row | patch.col) == 0;
  if (slot == nullptr || !first) return;
  const Codec& codec = launch.codec;
  *slot = kVisit == Visit::kClear ? 0.0f : float_scale(codec.element, *slot, codec.pow2).dec;
}

}  // namespace fp8comm::cuda
