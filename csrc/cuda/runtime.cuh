// The host's calls of the CUDA runtime that every launcher makes.
#pragma once

#include <cuda_runtime.h>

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

}  // namespace fp8comm::cuda
