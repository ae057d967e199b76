// Chooses each kernel, its grid and its shared memory, and launches it.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/aligned_pack.cuh"
#include "cuda/aligned_unpack.cuh"
#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/rotated.cuh"
#include "cuda/runtime.cuh"
#include "cuda/unpack.cuh"

namespace fp8comm::cuda {
namespace {

using KernelFunction = void (*)(Launch);

constexpr int kLogUsualWarps = 2;
constexpr int kDefaultSharedBytes = 48 * 1024;  // A kernel has to ask for more.
constexpr int kAmaxBytes = sizeof(float) << kLogMaxWarps;
constexpr uint32_t kMaxGridY = 65535;
constexpr int kMaxAlignedTerms = 128;  // Of a sum. Each takes room in every warp's shared memory.
static_assert(kLogUsualWarps <= kLogHeavyWarps);

// Before CUDA 12.1, a kernel's arguments have at most 4 KiB.
struct ShiftBatch {
  static constexpr int kMost = CUDART_VERSION >= 12010 ? 1024 : 500;
  int64_t* destination;
  int count;
  int64_t shifts[kMost];
};

// Unlike a copy from the host, this needs no pinned memory, and a graph keeps what it captured.
__global__ void write_shifts_kernel(const __grid_constant__ ShiftBatch batch) {
  for (int i = threadIdx.x; i < batch.count; i += blockDim.x)
    batch.destination[i] = batch.shifts[i];
}

struct Kernels {
  KernelFunction pack, pack_with_extras, unpack, reduce;
};

template <Element kElement>
Kernels quantizing_kernels() {
  return {pack_kernel<kElement, false>, pack_kernel<kElement, true>, unpack_kernel<kElement>,
          reduce_kernel<kElement>};
}

Kernels kernels_of(const Codec& codec) {
  const Element element = codec.element;
  if (codec.rule == Rule::kHadamard) {
    const KernelFunction packs[] = {pack_rotated_kernel<2, false>, pack_rotated_kernel<4, false>,
                                    pack_rotated_kernel<6, false>, pack_rotated_kernel<8, false>};
    return {packs[code_bits(element) / 2 - 1], pack_rotated_kernel<0, true>, unpack_rotated_kernel,
            reduce_rotated_kernel};
  }
  if (element == Element::kE4M3) return quantizing_kernels<Element::kE4M3>();
  if (element == Element::kE5M2) return quantizing_kernels<Element::kE5M2>();
  if (element == Element::kE2M1) return quantizing_kernels<Element::kE2M1>();
  if (element == Element::kInt8) return quantizing_kernels<Element::kInt8>();
  if (element == Element::kCubic) return quantizing_kernels<Element::kCubic>();
  return {pack_exact_kernel, pack_exact_kernel, unpack_kernel<Element::kExact>,
          reduce_kernel<Element::kExact>};
}

template <Element kElement, Rule kRule>
Kernels aligned_kernels(DType dtype) {
  const auto of = [](auto constant) -> Kernels {
    constexpr DType kDType = decltype(constant)::value;
    return {pack_aligned_kernel<kElement, kRule, kDType, false>,
            pack_aligned_kernel<kElement, kRule, kDType, true>,
            unpack_aligned_kernel<kElement, kRule, kDType>,
            reduce_aligned_kernel<kElement, kRule, kDType>};
  };
  if (dtype == DType::kFloat32) return of(std::integral_constant<DType, DType::kFloat32>());
  if (dtype == DType::kFloat16) return of(std::integral_constant<DType, DType::kFloat16>());
  return of(std::integral_constant<DType, DType::kBFloat16>());
}

// For any codec but `exact` and the rotated ones.
Kernels aligned_kernels_of(const Codec& codec) {
  const Element element = codec.element;
  if (codec.rule == Rule::kNv) return aligned_kernels<Element::kE2M1, Rule::kNv>(codec.dtype);
  if (codec.rule == Rule::kBf16) return aligned_kernels<Element::kCubic, Rule::kBf16>(codec.dtype);
  if (codec.rule == Rule::kMx) {
    if (element == Element::kE4M3) return aligned_kernels<Element::kE4M3, Rule::kMx>(codec.dtype);
    if (element == Element::kE5M2) return aligned_kernels<Element::kE5M2, Rule::kMx>(codec.dtype);
    return aligned_kernels<Element::kE2M1, Rule::kMx>(codec.dtype);
  }
  if (element == Element::kE4M3) return aligned_kernels<Element::kE4M3, Rule::kFloat>(codec.dtype);
  if (element == Element::kE5M2) return aligned_kernels<Element::kE5M2, Rule::kFloat>(codec.dtype);
  return aligned_kernels<Element::kInt8, Rule::kFloat>(codec.dtype);
}

int patch_bytes(DType dtype) { return kPatchElements * item_size(dtype); }

Stages plan_stages(Kernel kernel, const Layout& layout, const Buffers& operands) {
  const Codec& codec = layout.codec;
  const int codes = codec.element == Element::kExact  ? patch_bytes(codec.wire_dtype)
                    : codec.element == Element::kE2M1 ? kPatchElements / 2
                                                      : kPatchElements;
  const int residual = operands.residual ? patch_bytes(operands.residual_dtype) : 0;
  const int values = patch_bytes(residual > 0 ? DType::kFloat32 : codec.dtype);
  const bool has_terms = residual > 0 || layout.base_shift != 0;
  const int terms = has_terms ? std::max(patch_bytes(codec.dtype), residual) : 0;
  const int spare = kernel == Kernel::kPack ? std::max(terms, codes) : terms;
  const int packed = kernel == Kernel::kAmax   ? 0
                     : kernel == Kernel::kPack ? kScaleStageBytes
                                               : kScaleStageBytes + codes;
  if (kernel != Kernel::kReduce) return {values, values + spare, packed, values + spare + packed};

  const int rounded = operands.sum_dtype == DType::kFloat32 ? 0 : patch_bytes(operands.sum_dtype);
  return {values, values + spare, packed,
          std::max(values + spare + kReduceDepth * packed, patch_bytes(DType::kFloat32) + rounded)};
}

// Only one step of decoded values is staged.
Stages plan_aligned_stages(Kernel kernel, const Layout& layout, const Buffers& operands) {
  if (kernel == Kernel::kPack) return {};
  const bool reduces = kernel == Kernel::kReduce;
  const int values = patch_bytes(reduces ? operands.sum_dtype : layout.codec.dtype) / kSteps;
  const int terms = reduces ? (layout.peers.size() * sizeof(Term) + 127) / 128 * 128 : 0;
  return {values, values, terms, values + terms};
}

// Whether they do this kind of work, and the aligned segments are aligned in these buffers too.
bool takes_aligned_kernels(Kernel kernel, const Layout& layout, const Operands& operands) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(operands.data);
  for (const int64_t shift : operands.peer_shifts) bits |= shift;
  bits |= reinterpret_cast<uintptr_t>(operands.sum);
  if (kernel == Kernel::kReduce && !layout.sums_are_aligned) return false;
  if (kernel != Kernel::kReduce || layout.own_peer >= 0) {
    bits |= reinterpret_cast<uintptr_t>(operands.tensor);
    for (const int64_t shift : operands.tensor_shifts) bits |= shift;
  }
  if (reinterpret_cast<uintptr_t>(operands.scales) % scale_bytes(layout.codec.rule) != 0)
    return false;
  return !layout.aligned.empty() && bits % kVector == 0 && kernel != Kernel::kAmax &&
         (kernel != Kernel::kReduce || layout.peers.size() <= kMaxAlignedTerms) &&
         operands.residual == nullptr && layout.base_shift == 0;
}

void check_is_supported(Kernel kernel, const Layout& layout, const Operands& operands) {
  const Codec& codec = layout.codec;
  if (codec.dtype == DType::kBytes ||
      (codec.element == Element::kExact && codec.wire_dtype == DType::kBytes)) {
    const bool copies = kernel == Kernel::kUnpack || kernel == Kernel::kPack;
    if (!copies || codec.element != Element::kExact || codec.dtype != codec.wire_dtype) {
      throw std::invalid_argument("raw bytes can only be copied; give the table a float dtype");
    }
  }
  if (operands.residual != nullptr && layout.base_shift != 0) {
    throw std::invalid_argument("a table with bases takes no residual");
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
    launch_.own_peer = layout.own_peer;
    launch_.sum_size = item_size(operands.sum_dtype);
    launch_.base_shift = layout.base_shift;
    launch_.flags_index = layout.flags_index;
    if (layout.is_inline()) {
      launch_.inline_tilings[0] = layout.tilings.front();
      launch_.inline_tilings[1] = layout.tilings.back();
      std::copy(layout.peers.begin(), layout.peers.end(), launch_.inline_peers);
    } else if (image == nullptr) {
      throw std::invalid_argument("this table needs its image on the device");
    } else {
      const auto next = [&](const auto& list) {
        const auto* const first = reinterpret_cast<decltype(list.data())>(image);
        image += list.size() * sizeof *first;
        return first;
      };
      launch_.tilings = next(layout.tilings);
      launch_.peers = next(layout.peers);
      launch_.relocations = next(layout.relocations);
      launch_.peer_numbers = next(layout.peer_numbers);
      launch_.first_patches = next(layout.first_patches);
    }
  }

  void pass_shifts(const Operands& operands, int64_t* scratch) {
    launch_.num_tensor_shifts = static_cast<int>(operands.tensor_shifts.size());
    launch_.has_peer_shifts = !operands.peer_shifts.empty();
    std::vector<int64_t> shifts = operands.tensor_shifts;
    shifts.insert(shifts.end(), operands.peer_shifts.begin(), operands.peer_shifts.end());
    if (scratch_bytes(operands) == 0) {
      std::copy(shifts.begin(), shifts.end(), launch_.inline_shifts);
      return;
    }
    if (scratch == nullptr) throw std::invalid_argument("this many buffers need scratch memory");
    launch_.shifts = scratch;
    for (size_t first = 0; first < shifts.size(); first += ShiftBatch::kMost) {
      ShiftBatch batch = {
          scratch + first,
          static_cast<int>(std::min<size_t>(shifts.size() - first, ShiftBatch::kMost)),
          {}};
      std::copy_n(&shifts[first], batch.count, batch.shifts);
      void* arguments[] = {&batch};
      check(cudaLaunchKernel(entry(write_shifts_kernel), dim3(1), dim3(128), arguments, 0, stream_),
            "pass the buffers' addresses");
    }
  }

  void run_aligned(Kernel kernel) {
    plan(layout_.aligned, plan_aligned_stages(kernel, layout_, launch_.operands), kLogMaxWarps);
    launch(kernel, aligned_kernels_of(layout_.codec));
  }

  void run_general(Kernel kernel, const Patches& patches) {
    const bool is_heavy = kernel == Kernel::kReduce || layout_.codec.rule == Rule::kHadamard;
    plan(patches, plan_stages(kernel, layout_, launch_.operands),
         is_heavy ? kLogHeavyWarps : kLogMaxWarps);
    launch(kernel, kernels_of(layout_.codec));
  }

 private:
  void plan(const Patches& patches, const Stages& stages, int log_most_warps) {
    patches_ = patches;
    launch_.first_patch = patches.begin;
    launch_.stages = stages;
    launch_.shares_amax = launch_.large_groups = false;
    // Under a limit each SM gets one thread block, which should then fill it.
    launch_.log_warps = layout_.max_sms == 0 ? kLogUsualWarps : log_most_warps;
    while (shared_bytes(launch_.log_warps) > most_shared_ && launch_.log_warps > 0) {
      --launch_.log_warps;
    }
  }

  void launch(Kernel kernel, const Kernels& kernels) {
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

  void amax() {
    per_slot(visit_slots_kernel<Visit::kClear>);
    per_patch(amax_kernel, launch_.num_peers, "launch amax");
  }

  void pack(KernelFunction function) {
    // Thread blocks grow to the largest group of patches that fits into shared memory.
    for (int log = 1; log <= kLogMaxWarps && shared_bytes(log) <= most_shared_; ++log) {
      if ((patches_.log_groups >> log & 1) == 0) continue;
      launch_.shares_amax = true;
      launch_.log_warps = std::max(launch_.log_warps, log);
    }
    launch_.large_groups = patches_.log_groups >> launch_.log_warps > 1;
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
    const uint32_t patches = patches_.end - patches_.begin;
    launch_.num_blocks = (patches + patches_per_block - 1) / patches_per_block;
    dim3 grid(launch_.num_blocks, std::min(peers, kMaxGridY));
    if (const uint32_t most = layout_.max_sms) {
      grid.x = std::min(grid.x, most);
      grid.y = std::min(grid.y, most / grid.x);
    }
    void* arguments[] = {&launch_};
    check(cudaLaunchKernel(entry(function), grid, dim3(threads), arguments, shared, stream_),
          action);
  }

  const Layout& layout_;
  cudaStream_t stream_;
  int most_shared_ = 0;
  Patches patches_;
  Launch launch_ = {};
};

}  // namespace

int64_t scratch_bytes(const Operands& operands) {
  const size_t shifts = operands.tensor_shifts.size() + operands.peer_shifts.size();
  return shifts > kMaxInlineShifts ? shifts * sizeof(int64_t) : 0;
}

void run(Kernel kernel, const Layout& layout, const uint8_t* image, const Operands& operands,
         int64_t* scratch, int device, void* stream) {
  check_is_supported(kernel, layout, operands);
  Launcher launcher(layout, image, operands, device, stream);
  launcher.pass_shifts(operands, scratch);
  const Patches &aligned = layout.aligned, &edges = layout.edges;
  if (!takes_aligned_kernels(kernel, layout, operands)) {
    return launcher.run_general(kernel, {0, edges.end, aligned.log_groups | edges.log_groups});
  }
  launcher.run_aligned(kernel);
  if (!edges.empty()) launcher.run_general(kernel, edges);
}

void load(const Layout& layout, int device) {
  select_device(device);
  const auto load_all = [](auto... functions) {
    cudaFuncAttributes attributes;
    (check(cudaFuncGetAttributes(&attributes, entry(functions)), "load the kernels"), ...);
  };
  const auto load_four = [&](const Kernels& kernels) {
    load_all(kernels.pack, kernels.pack_with_extras, kernels.unpack, kernels.reduce);
  };
  load_four(kernels_of(layout.codec));
  if (!layout.aligned.empty()) load_four(aligned_kernels_of(layout.codec));
  load_all(amax_kernel, visit_slots_kernel<Visit::kClear>,
           visit_slots_kernel<Visit::kTurnIntoScale>, write_shifts_kernel);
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
  // A family's machine code and its PTX are two targets.
  capabilities.erase(std::unique(capabilities.begin(), capabilities.end()), capabilities.end());
  return capabilities;
}

}  // namespace fp8comm::cuda
