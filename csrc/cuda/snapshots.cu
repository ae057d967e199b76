// Launches the kernels on a snapshot.
#include "cuda/kernels.h"
#include "cuda/runtime.cuh"
#include "cuda/snapshots.cuh"

namespace fp8comm::cuda {

void run(const RowComparison& job, int device, void* stream) {
  const int64_t blocks = blocks_for(job.pieces(), kSnapshotThreads / kLanes);
  enqueue(compare_rows_kernel, job, blocks, kSnapshotThreads, 0, device, stream);
}

void run(const SnapshotUpdate& job, int device, void* stream) {
  const int64_t blocks = blocks_for(job.nbytes, kUpdatedBytes);
  enqueue(update_snapshot_kernel, job, blocks, kSnapshotThreads, 0, device, stream);
}

}  // namespace fp8comm::cuda
