// Launches the kernels that find the words that changed, and apply them.
#include "cuda/changes.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.cuh"

namespace fp8comm::cuda {

void run(const FindChanges& job, int device, void* stream) {
  enqueue(find_changes_kernel, job, job.count, kLanes, 0, device, stream);
}

void run(const JoinRecords& job, int device, void* stream) {
  enqueue(join_records_kernel, job, job.count, kJoiningThreads, 0, device, stream);
}

void run(const ApplyChanges& job, int device, void* stream) {
  enqueue(apply_changes_kernel, job, job.count, kLanes, 0, device, stream);
}

}  // namespace fp8comm::cuda
