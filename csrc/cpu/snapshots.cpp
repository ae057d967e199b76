// The kernels on a snapshot.
#include "cpu/snapshots.h"

#include <algorithm>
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

void run(const Loops& loops, const SnapshotUpdate& job, int max_threads) {
  constexpr int kPiece = 1024;
  const int size = item_size(job.dtype);
  const int64_t elements = job.nbytes / size;
  std::atomic<bool> has_changed{false};
  share(elements, elements, max_threads, [&](int64_t begin, int64_t end) {
    uint8_t rounded[2 * kPiece];
    bool differs = false;
    for (int64_t first = begin; first < end; first += kPiece) {
      const int count = std::min<int64_t>(kPiece, end - first);
      const uint8_t* values = job.values + first * item_size(job.values_dtype);
      uint8_t* const kept = job.snapshot + first * size;
      if (job.values_dtype != job.dtype) {
        // After the first change, which in training is near the start, nothing is compared.
        uint8_t* const to = differs ? kept : rounded;
        loops.narrow(reinterpret_cast<const float*>(values), count, job.dtype, to);
        values = to;
      }
      differs = differs || memcmp(kept, values, count * size) != 0;
      if (differs && values != kept) memcpy(kept, values, count * size);
    }
    if (differs) has_changed = true;
  });
  if (has_changed) *job.changed = 1;
}

}  // namespace fp8comm::cpu
