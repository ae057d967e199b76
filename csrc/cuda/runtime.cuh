// The host's calls of the CUDA runtime that every launcher makes.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace fp8comm::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorNoKernelImageForDevice) {
    message += "; `fp8comm doctor` compares this build with the driver and the GPU";
  }
  throw std::runtime_error(message);
}

// cudaSetDevice binds the primary context even on the current device, and so displaces a green one.
inline void select_device(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "read the current device");
  if (current != device) check(cudaSetDevice(device), "select the tensor's device");
}

template <typename Argument>
const void* entry(void (*function)(Argument)) {
  return reinterpret_cast<const void*>(function);
}

inline int64_t blocks_for(int64_t count, int64_t each) { return (count + each - 1) / each; }

// Launches a kernel that takes no table.
template <typename Job>
void enqueue(void (*kernel)(Job), Job job, int64_t blocks, int threads, int shared, int device,
             void* stream) {
  if (blocks > INT32_MAX) throw std::invalid_argument("this tensor is too large for one launch");
  select_device(device);
  void* arguments[] = {&job};
  check(cudaLaunchKernel(entry(kernel), dim3(blocks), dim3(threads), arguments, shared,
                         static_cast<cudaStream_t>(stream)),
        "launch a kernel");
}

}  // namespace fp8comm::cuda
