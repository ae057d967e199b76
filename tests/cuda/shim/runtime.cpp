// The CUDA runtime's functions, with its limits. None that synchronizes, allocates or copies is
// here, so code that called one would not load.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "shim.h"

ShimState shim_state;

namespace {

std::mutex device_mutex;  // There is one set of fibers.
std::map<const void*, size_t> reserved_shared;

int most_shared() {
  const int64_t capability = shim_state.capability;
  return capability == 80 ? 163 * 1024 : capability == 89 ? 99 * 1024 : shim::kMaxShared;
}

cudaError_t answer(bool is_valid = true) {
  if (++shim_state.calls == shim_state.failing_call) return cudaErrorNoKernelImageForDevice;
  return is_valid ? cudaSuccess : cudaErrorInvalidValue;
}

bool fits(dim3 shape, dim3 most) {
  return shape.x - 1 < most.x && shape.y - 1 < most.y && shape.z - 1 < most.z;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "no kernel image";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 0;
  return answer();
}

cudaError_t cudaGetDevice(int* device) {
  *device = shim_state.device;
  return answer();
}

cudaError_t cudaSetDevice(int device) {
  shim_state.green_context = 0;
  shim_state.device = device;
  return answer();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = most_shared();
  return answer(attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin &&
                device == shim_state.device);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return answer(); }

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  reserved_shared[kernel] = value;
  return answer(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value <= most_shared());
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const std::lock_guard lock(device_mutex);
  const size_t allowed = reserved_shared.try_emplace(kernel, 48 * 1024).first->second;
  const bool is_valid = fits(grid, {0x7FFFFFFF, 65535, 65535}) && fits(block, shim::kMaxThreads) &&
                        block.x % shim::kLanes == 0 && shared <= allowed;
  if (const cudaError_t error = answer(is_valid)) return error;
  gridDim = grid;
  blockDim = block;
  shim_state.stream = stream;
  ++shim_state.launches;
  shim_state.most_blocks =
      std::max<int64_t>(shim_state.most_blocks, int64_t{grid.x} * grid.y * grid.z);
  if (shim_state.runner != nullptr) {
    shim_state.runner(kernel, grid.x, grid.y, block.x, arguments[0], shared);
  } else {
    shim::run_grid([&] { shim::call_kernel(kernel, arguments[0]); }, shared);
  }
  return cudaSuccess;
}
