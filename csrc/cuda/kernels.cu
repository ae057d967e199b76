// Chooses each kernel, its grid and its shared memory, and launches it.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/unpack.cuh"

namespace fp8comm::cuda {
namespace {

using KernelFunction = void (*)(Launch);

constexpr int kLogUsualWarps = 2;
constexpr int kDefaultSharedBytes = 48 * 1024;  // A kernel has to ask for more.
constexpr int kAmaxBytes = sizeof(float) << kLogMaxWarps;
constexpr uint32_t kMaxGridY = 65535;
static_assert(kLogUsualWarps <= kLogDecodeWarps);

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorNoKernelImageForDevice) {
    message += "; `fp8comm doctor` compares this build with the driver and the GPU";
  }
  throw std::runtime_error(message);
}

// cudaSetDevice binds the primary context even on the current device, and so displaces a green one.
void select_device(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "read the current device");
  if (current != device) check(cudaSetDevice(device), "select the tensor's device");
}

const void* entry(KernelFunction function) { return reinterpret_cast<const void*>(function); }

struct Kernels {
  KernelFunction pack, pack_with_extras, unpack, reduce;
};

template <Element kElement>
Kernels quantizing_kernels() {
  return {pack_kernel<kElement, false>, pack_kernel<kElement, true>, unpack_kernel<kElement>,
          reduce_kernel<kElement>};
}

Kernels kernels_of(Element element) {
  if (element == Element::kE4M3) return quantizing_kernels<Element::kE4M3>();
  if (element == Element::kE5M2) return quantizing_kernels<Element::kE5M2>();
  if (element == Element::kE2M1) return quantizing_kernels<Element::kE2M1>();
  if (element == Element::kInt8) return quantizing_kernels<Element::kInt8>();
  return {pack_exact_kernel, pack_exact_kernel, unpack_kernel<Element::kExact>,
          reduce_kernel<Element::kExact>};
}

int patch_bytes(DType dtype) { return kPatchElements * item_size(dtype); }

Stages plan_stages(Kernel kernel, const Layout& layout, const Buffers& operands) {
  const Codec& codec = layout.codec;
  const int codes = codec.element == Element::kExact  ? patch_bytes(codec.wire_dtype)
                    : codec.element == Element::kE2M1 ? kPatchElements / 2
                                                      : kPatchElements;
  const int residual = operands.residual ? patch_bytes(operands.residual_dtype) : 0;
  const bool sums = kernel != Kernel::kUnpack && (layout.addends.size() > 1 || residual > 0);
  const int values = patch_bytes(sums ? DType::kFloat32 : codec.dtype);
  const int terms = sums ? std::max(patch_bytes(codec.dtype), residual) : 0;
  const int spare = kernel == Kernel::kPack ? std::max(terms, codes) : terms;
  const int packed = kernel == Kernel::kAmax   ? 0
                     : kernel == Kernel::kPack ? kScaleStageBytes
                                               : kScaleStageBytes + codes;
  if (kernel != Kernel::kReduce) return {values, values + spare, packed, values + spare + packed};

  const int rounded = operands.sum_dtype == DType::kFloat32 ? 0 : patch_bytes(operands.sum_dtype);
  return {values, values + spare, packed,
          std::max(values + spare + kReduceDepth * packed, patch_bytes(DType::kFloat32) + rounded)};
}

void check_is_supported(Kernel kernel, const Layout& layout, const Operands& operands) {
  const Codec& codec = layout.codec;
  if (codec.dtype == DType::kBytes ||
      (codec.element == Element::kExact && codec.wire_dtype == DType::kBytes)) {
    const bool copies =
        kernel == Kernel::kUnpack || (kernel == Kernel::kPack && layout.addends.size() == 1);
    if (!copies || codec.element != Element::kExact || codec.dtype != codec.wire_dtype) {
      throw std::invalid_argument("raw bytes can only be copied; give the table a float dtype");
    }
  }
  if (operands.residual != nullptr && !layout.strides_are_whole_elements) {
    throw std::invalid_argument("with a residual, run strides must be whole elements");
  }
}

class Launcher {
 public:
  Launcher(const Layout& layout, const uint8_t* image, const Operands& operands, int device,
           void* stream)
      : layout_(layout), stream_(static_cast<cudaStream_t>(stream)) {
    select_device(device);
    check(cudaDeviceGetAttribute(&most_shared_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "read the size of shared memory");
    launch_.codec = layout.codec;
    launch_.block = layout.block;
    launch_.operands = operands;
    launch_.num_segments = static_cast<int>(layout.tilings.size());
    launch_.num_peers = static_cast<int>(layout.peers.size());
    launch_.num_addends = static_cast<int>(layout.addends.size());
    launch_.own_peer = layout.own_peer;
    if (layout.is_inline()) {
      launch_.inline_tiling = layout.tilings[0];
      std::copy(layout.peers.begin(), layout.peers.end(), launch_.inline_peers);
      std::copy(layout.addends.begin(), layout.addends.end(), launch_.inline_addends);
    } else if (image == nullptr) {
      throw std::invalid_argument("this table needs its image on the device");
    } else {
      launch_.tilings = reinterpret_cast<const Tiling*>(image);
      launch_.peers = reinterpret_cast<const Peer*>(launch_.tilings + launch_.num_segments);
      launch_.addends = reinterpret_cast<const int64_t*>(launch_.peers + launch_.num_peers);
      launch_.first_patches =
          reinterpret_cast<const uint32_t*>(launch_.addends + launch_.num_addends);
    }
  }

  void run(Kernel kernel) {
    launch_.stages = plan_stages(kernel, layout_, launch_.operands);
    launch_.log_warps = kLogUsualWarps;
    while (shared_bytes(launch_.log_warps) > most_shared_ && launch_.log_warps > 0) {
      --launch_.log_warps;
    }
    const Kernels kernels = kernels_of(layout_.codec.element);
    const bool extras = launch_.operands.key != nullptr || launch_.operands.residual != nullptr;
    switch (kernel) {
      case Kernel::kAmax:
        return amax();
      case Kernel::kPack:
        return pack(extras ? kernels.pack_with_extras : kernels.pack);
      case Kernel::kUnpack:
        return per_patch(kernels.unpack, launch_.num_peers, "launch unpack");
      case Kernel::kReduce:
        return per_patch(kernels.reduce, 1, "launch reduce");
    }
  }

 private:
  void amax() {
    per_slot(visit_slots_kernel<Visit::kClear>);
    per_patch(amax_kernel, launch_.num_peers, "launch amax");
  }

  void pack(KernelFunction function) {
    // Thread blocks grow to the largest group of patches that fits into shared memory.
    for (int log = 1; log <= kLogMaxWarps && shared_bytes(log) <= most_shared_; ++log) {
      if ((layout_.log_groups >> log & 1) == 0) continue;
      launch_.shares_amax = true;
      launch_.log_warps = std::max(launch_.log_warps, log);
    }
    launch_.large_groups = layout_.log_groups >> launch_.log_warps > 1;
    if (launch_.large_groups) amax();
    per_patch(function, launch_.num_peers, "launch pack");
    if (launch_.large_groups) per_slot(visit_slots_kernel<Visit::kTurnIntoScale>);
  }

  int shared_bytes(int log_warps) const {
    return (launch_.stages.warp_bytes << log_warps) + kAmaxBytes;
  }

  void per_patch(KernelFunction function, uint32_t peers, const char* action) {
    const int shared = shared_bytes(launch_.log_warps);
    if (shared > kDefaultSharedBytes) {
      // Always the most, so that threads launching the same kernel cannot lower it for each other.
      check(cudaFuncSetAttribute(entry(function), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 most_shared_),
            "reserve shared memory");
    }
    enqueue(function, 1 << launch_.log_warps, peers, kLanes << launch_.log_warps, shared, action);
  }

  void per_slot(KernelFunction function) {
    constexpr int kThreads = 128;
    enqueue(function, kThreads, launch_.num_peers, kThreads, 0, "launch the visit of amax slots");
  }

  void enqueue(KernelFunction function, uint32_t patches_per_block, uint32_t peers, int threads,
               int shared, const char* action) {
    const uint32_t layers = (peers + kMaxGridY - 1) / kMaxGridY;
    const dim3 grid((layout_.num_patches + patches_per_block - 1) / patches_per_block,
                    (peers + layers - 1) / layers, layers);
    void* arguments[] = {&launch_};
    check(cudaLaunchKernel(entry(function), grid, dim3(threads), arguments, shared, stream_),
          action);
  }

  const Layout& layout_;
  cudaStream_t stream_;
  int most_shared_ = 0;
  Launch launch_ = {};
};

}  // namespace

void run(Kernel kernel, const Layout& layout, const uint8_t* image, const Operands& operands,
         int device, void* stream) {
  check_is_supported(kernel, layout, operands);
  Launcher(layout, image, operands, device, stream).run(kernel);
}

void load(const Layout& layout, int device) {
  select_device(device);
  const Kernels kernels = kernels_of(layout.codec.element);
  const KernelFunction functions[] = {kernels.pack,
                                      kernels.pack_with_extras,
                                      kernels.unpack,
                                      kernels.reduce,
                                      amax_kernel,
                                      visit_slots_kernel<Visit::kClear>,
                                      visit_slots_kernel<Visit::kTurnIntoScale>};
  for (const KernelFunction function : functions) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, entry(function)), "load the kernels");
  }
}

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "read the driver's version");
  return version;
}

std::vector<int> architectures() {
  std::vector<int> capabilities = {__CUDA_ARCH_LIST__};
  for (int& capability : capabilities) capability /= 10;
  return capabilities;
}

}  // namespace fp8comm::cuda
