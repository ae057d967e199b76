// The CUDA backend's source, unchanged. This is the file that the sanitizers instrument.
#include "device.h"

#include "cuda/kernels.cu"
#include "cuda/layout.cpp"
#include "cuda/operands.cu"

void shim::call_kernel(const void* kernel, const void* argument) {
  using namespace fp8comm::cuda;
  if (kernel == entry(write_shifts_kernel)) {
    return write_shifts_kernel(*static_cast<const ShiftBatch*>(argument));
  }
  using namespace fp8comm;
  if (kernel == entry(swizzle_kernel))
    return swizzle_kernel(*static_cast<const Swizzle*>(argument));
  if (kernel == entry(transpose_kernel)) {
    return transpose_kernel(*static_cast<const Transposition*>(argument));
  }
  for (const auto pack : {pack_columns_kernel<Element::kE4M3>, pack_columns_kernel<Element::kE5M2>,
                          pack_columns_kernel<Element::kE2M1>, pack_columns_kernel<Element::kInt8>,
                          pack_whole_columns_kernel<Element::kE4M3>,
                          pack_whole_columns_kernel<Element::kE5M2>, pack_rotated_columns_kernel}) {
    if (kernel == entry(pack)) return pack(*static_cast<const ColumnPack*>(argument));
  }
  reinterpret_cast<KernelFunction>(kernel)(*static_cast<const Launch*>(argument));
}
