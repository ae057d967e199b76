// Shares a job's items among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/float_mode.h"

namespace fp8comm::cpu {

// Gives each thread a range of `count` items.
template <typename Work>
void share(int64_t count, int64_t elements, int max_threads, Work work) {
  constexpr int64_t kThreadSize = 1 << 17;  // In elements: enough for a thread to be worth waking.
  const int threads =
      std::clamp<int64_t>(std::min(elements / kThreadSize, count), 1, std::max(max_threads, 1));
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int thread = 0; thread < threads; ++thread) {
    const DefaultFloatMode mode;
    work(count * thread / threads, count * (thread + 1) / threads);
  }
}

}  // namespace fp8comm::cpu
