// The CUDA backend's source, unchanged. This is the file that the sanitizers instrument.
#include "device.h"

#include "cuda/kernels.cu"
#include "cuda/layout.cpp"

void shim::call_kernel(const void* kernel, const void* argument) {
  using namespace fp8comm::cuda;
  if (kernel == entry(write_shifts_kernel)) {
    return write_shifts_kernel(*static_cast<const ShiftBatch*>(argument));
  }
  reinterpret_cast<KernelFunction>(kernel)(*static_cast<const Launch*>(argument));
}
