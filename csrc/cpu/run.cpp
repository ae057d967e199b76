// Cuts a launch into jobs and shares them among threads.
#include "cpu/run.h"

#include <cstring>
#include <vector>

#include "cpu/float_mode.h"
#include "cpu/worker.h"

namespace fp8comm::cpu {
namespace {

// In elements. A job is long enough to stream memory, and a thread to be worth waking.
constexpr int64_t kJobSize = 1 << 18;
constexpr int64_t kThreadSize = 1 << 17;

// A range of the regions of one segment of one peer.
struct Job {
  const Matrix* matrix;
  const Peer* peer;
  Tiling regions;
  int64_t begin, end;
  uint32_t amax = 0;
  bool nonfinite = false;
};

std::vector<Job> plan_jobs(Kernel kernel, const Table& table, const std::vector<Matrix>& matrices,
                           int64_t job_size) {
  std::vector<Job> jobs;
  const size_t num_peers = kernel == Kernel::kReduce ? 1 : table.peers.size();
  for (size_t peer = 0; peer < num_peers; ++peer) {
    for (const Matrix& matrix : matrices) {
      const Tiling regions = kernel == Kernel::kAmax   ? matrix.strips()
                             : kernel == Kernel::kPack ? matrix.block_groups()
                                                       : matrix.patches(matrix.whole());
      const int64_t count = regions.size(),
                    step = ceil_div(job_size, regions[0].rows * regions[0].cols);
      for (int64_t begin = 0; begin < count; begin += step) {
        jobs.push_back(
            {&matrix, &table.peers[peer], regions, begin, std::min(begin + step, count)});
      }
    }
  }
  return jobs;
}

void work(Worker& worker, Kernel kernel, Job& job) {
  for (int64_t i = job.begin; i < job.end; ++i) {
    const Region region = job.regions[i];
    switch (kernel) {
      case Kernel::kAmax:
        job.amax = std::max(job.amax, worker.amax(*job.matrix, *job.peer, region));
        break;
      case Kernel::kPack:
        job.amax = std::max(job.amax, worker.pack(*job.matrix, *job.peer, region));
        break;
      case Kernel::kUnpack:
        worker.unpack(*job.matrix, *job.peer, region);
        break;
      case Kernel::kReduce:
        worker.reduce(*job.matrix, region);
        break;
    }
  }
  job.nonfinite = worker.met_nonfinite();
}

void write_amaxes(const std::vector<Job>& jobs, const Operands& operands) {
  uint32_t amax = 0;
  for (const Job& job : jobs) {
    amax = job.begin == 0 ? job.amax : std::max(amax, job.amax);
    const int64_t offset = job.matrix->segment.amax_offset + job.peer->packed_offset;
    memcpy(operands.amax + offset, &amax, sizeof amax);
  }
}

void report_packed(const std::vector<Job>& jobs, const Operands& operands) {
  for (const Job& job : jobs) {
    // As integers, which no float mode affects.
    if (operands.seen_amax && int32_t(to_bits(*operands.seen_amax)) < int32_t(job.amax)) {
      *operands.seen_amax = from_bits(job.amax);
    }
    if (operands.overflowed && job.nonfinite) *operands.overflowed = 1;
  }
}

}  // namespace

int64_t count_elements(const Table& table) {
  int64_t elements = 0;
  for (const Segment& segment : table.segments) elements += segment.rows * segment.cols;
  return elements * table.peers.size();
}

void run(const Loops& loops, Kernel kernel, const Table& table, const Operands& operands,
         int max_threads) {
  if (!operands.peer_shifts.empty()) {
    Table located = table;
    located.peers = operands.locate(table.peers);
    Operands unshifted = operands;
    unshifted.peer_shifts.clear();
    return run(loops, kernel, located, unshifted, max_threads);
  }
  std::vector<Matrix> matrices;
  matrices.reserve(table.segments.size());
  for (const Segment& segment : table.segments) {
    matrices.emplace_back(table.codec, segment, kernel != Kernel::kAmax);
    if (!table.homes.empty()) matrices.back().home = &table.homes[matrices.size() - 1];
  }
  const int64_t elements = count_elements(table);
  const int threads = std::clamp<int64_t>(elements / kThreadSize, 1, std::max(max_threads, 1));
  const int64_t job_size = std::min(kJobSize, ceil_div(elements, 4 * threads));
  std::vector<Job> jobs = plan_jobs(kernel, table, matrices, threads > 1 ? job_size : elements);

  // Each thread sets its own mode: one started in ours would keep it, and run torch's code in it.
  if (threads == 1) {
    const DefaultFloatMode mode;
    Worker worker(loops, table, operands);
    for (Job& job : jobs) work(worker, kernel, job);
  } else {
#pragma omp parallel num_threads(threads)
    {
      const DefaultFloatMode mode;
      Worker worker(loops, table, operands);
#pragma omp for schedule(dynamic) nowait
      for (size_t i = 0; i < jobs.size(); ++i) work(worker, kernel, jobs[i]);
    }
  }

  if (kernel == Kernel::kAmax) write_amaxes(jobs, operands);
  if (kernel == Kernel::kPack && table.codec.rule != Rule::kNone) report_packed(jobs, operands);
}

}  // namespace fp8comm::cpu
