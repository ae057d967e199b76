// Launches the kernels for a matmul's operands.
#include "cuda/kernels.h"
#include "cuda/operands.cuh"
#include "cuda/runtime.cuh"

namespace fp8comm::cuda {
namespace {

// One thread for each column and each run of it.
template <typename Job>
void by_column(void (*kernel)(Job), const Job& job, int run, int shared, int device, void* stream) {
  const int64_t blocks = blocks_for(blocks_for(job.rows, run) * job.cols, kOperandThreads);
  enqueue(kernel, job, blocks, kOperandThreads, shared, device, stream);
}

}  // namespace

void run(const ColumnPack& job, int device, void* stream) {
  const Element element = job.codec.element;
  if (job.codec.rule == Rule::kHadamard) {
    const int shared = kOperandThreads * kRotatedBlock * sizeof(float);
    return by_column(pack_rotated_columns_kernel, job, kRotatedBlock, shared, device, stream);
  }
  if (job.codec.block_cols == kWhole) {
    const auto kernel = element == Element::kE4M3 ? pack_whole_columns_kernel<Element::kE4M3>
                                                  : pack_whole_columns_kernel<Element::kE5M2>;
    return enqueue(kernel, job, blocks_for(job.cols, kLanes), kWholeColumnThreads,
                   kWholeColumnThreads * sizeof(float), device, stream);
  }
  const auto kernel = element == Element::kE4M3    ? pack_columns_kernel<Element::kE4M3>
                      : element == Element::kE5M2  ? pack_columns_kernel<Element::kE5M2>
                      : element == Element::kE2M1  ? pack_columns_kernel<Element::kE2M1>
                      : element == Element::kCubic ? pack_columns_kernel<Element::kCubic>
                                                   : pack_columns_kernel<Element::kInt8>;
  by_column(kernel, job, kColumnRun, 0, device, stream);
}

void run(const Transposition& job, int device, void* stream) {
  by_column(transpose_kernel, job, kSectorBytes * 8 / job.bits, 0, device, stream);
}

void run(const Swizzle& job, int device, void* stream) {
  enqueue(swizzle_kernel, job, job.tiles(), kOperandThreads, 0, device, stream);
}

}  // namespace fp8comm::cuda
