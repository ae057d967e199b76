// The kernels on a snapshot.
#include "cpu/snapshots.h"

#include <atomic>
#include <cstring>

#include "cpu/sharing.h"

namespace fp8comm::cpu {

void run(const Loops& loops, const RowComparison& job, int max_threads) {
  share(job.pieces(), job.rows * job.cols, max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [values, snapshot, count] = job.piece(i);
      loops.sum_squares({values, job.values_dtype}, {snapshot, job.dtype}, count,
                        job.squares + 2 * i);
    }
  });
}

void run(const Loops&, const SnapshotUpdate& job, int max_threads) {
  std::atomic<bool> has_changed{false};
  share(job.nbytes, job.nbytes / 2, max_threads, [&](int64_t begin, int64_t end) {
    // It stops at the first change, which in training is near the start.
    if (memcmp(job.snapshot + begin, job.values + begin, end - begin) == 0) return;
    memcpy(job.snapshot + begin, job.values + begin, end - begin);
    has_changed = true;
  });
  if (has_changed) *job.changed = 1;
}

}  // namespace fp8comm::cpu
