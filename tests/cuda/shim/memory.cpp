// Sees every access of the kernels on its way to AddressSanitizer. Finds races in shared memory,
// and counts reads of global memory.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda_pipeline_primitives.h"
#include "shim.h"

namespace fp8comm::cuda {
alignas(128) uint8_t dynamic_shared[2 * shim::kMaxShared];  // What a launch lacks is poisoned.
}

extern "C" void __real___asan_loadN(const void* address, size_t size);
extern "C" void __real___asan_storeN(const void* address, size_t size);

namespace shim {
namespace {

using fp8comm::cuda::dynamic_shared;

constexpr int16_t kSeveral = -1;

// Time advances with each barrier. An access is over for those who passed a barrier with it since.
uint32_t now = 0, block_barrier = 0, warp_barriers[kMaxThreads / kLanes];

struct Access {
  uint32_t time;
  int16_t warp;
  int16_t thread;

  static Access current() {
    return {now, static_cast<int16_t>(threadIdx.x / kLanes), static_cast<int16_t>(threadIdx.x)};
  }

  bool comes_before(const Access& next) const {
    return time < block_barrier || thread == next.thread ||
           (warp == next.warp && time < warp_barriers[warp]);
  }
};

struct SharedByte {
  Access write, read;
  bool is_awaited;
} history[sizeof dynamic_shared];

struct Copy {
  uint8_t* shared;
  const void* global;
  size_t size;
  size_t batch;
};

struct Pipeline {
  std::vector<Copy> copies;
  size_t batches;
} pipelines[kMaxThreads];

void touch_shared(size_t at, size_t size, bool writes) {
  const Access access = Access::current();
  for (SharedByte* byte = &history[at]; byte < &history[at + size]; ++byte) {
    if (byte->is_awaited) fail("race with a copy that was not awaited");
    if (!byte->write.comes_before(access)) fail("race with a write to shared memory");
    const bool follows_reads = byte->read.comes_before(access);
    if (writes && !follows_reads) fail("race with a read of shared memory");
    const int16_t warp = byte->read.warp == access.warp ? access.warp : kSeveral;
    (writes ? byte->write : byte->read) = follows_reads ? access : Access{now, warp, kSeveral};
  }
}

size_t distance(const void* from, const void* to) {
  return reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
}

[[gnu::always_inline]] inline void touch(const void* address, size_t size, bool writes) {
  if (const size_t at = distance(dynamic_shared, address); at < sizeof dynamic_shared) {
    touch_shared(at, size, writes);
  }
  const size_t at = distance(shim_state.watched, address), end = shim_state.watched_size;
  if (writes || at >= end) return;
  for (size_t i = at; i < std::min(at + size, end); ++i) shim_state.reads[i] += 1;
}

void mark_awaited(const Copy& copy, bool is_awaited) {
  SharedByte* const first = &history[copy.shared - dynamic_shared];
  for (size_t i = 0; i < copy.size; ++i) first[i].is_awaited = is_awaited;
}

}  // namespace

void open_shared_memory(int bytes) {
  __asan_poison_memory_region(dynamic_shared, sizeof dynamic_shared);
  __asan_unpoison_memory_region(dynamic_shared, bytes);
  // Junk that spoils any result: as floats, NaN or very large.
  memset(dynamic_shared, shim_state.backwards ? 0xFF : 0x7B, bytes);
  pass_block_barrier();
}

void pass_warp_barrier(int warp) { warp_barriers[warp] = ++now; }
void pass_block_barrier() { block_barrier = ++now; }

void check_no_copy_is_pending() {
  if (!pipelines[threadIdx.x].copies.empty()) fail("exit with a copy that was not awaited");
}

}  // namespace shim

using namespace shim;

void __pipeline_memcpy_async(void* shared, const void* global, size_t size) {
  if (size != 4 && size != 8 && size != 16) fail("a copy has 4, 8 or 16 bytes");
  if (distance(nullptr, shared) % size || distance(nullptr, global) % size) fail("misaligned copy");
  if (distance(dynamic_shared, shared) >= sizeof dynamic_shared) fail("a copy must go to shared");
  __real___asan_loadN(global, size);
  __real___asan_storeN(shared, size);
  touch(global, size, false);
  touch(shared, size, true);
  ++shim_state.copies;
  Pipeline& pipeline = pipelines[threadIdx.x];
  pipeline.copies.push_back({static_cast<uint8_t*>(shared), global, size, pipeline.batches});
  mark_awaited(pipeline.copies.back(), true);
}

void __pipeline_commit() { ++pipelines[threadIdx.x].batches; }

void __pipeline_wait_prior(size_t pending) {
  auto& [copies, batches] = pipelines[threadIdx.x];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch + pending < batches; ++copy) {
    mark_awaited(*copy, false);
    touch(copy->shared, copy->size, true);
    memcpy(copy->shared, copy->global, copy->size);
  }
  copies.erase(copies.begin(), copy);
}

// The linker's --wrap sends the compiler's checks here.
#define WRAP(name, size, writes)                         \
  extern "C" void __real___asan_##name(const void*);     \
  extern "C" void __wrap___asan_##name(const void* at) { \
    touch(at, size, writes);                             \
    __real___asan_##name(at);                            \
  }
#define WRAP_SIZE(size) WRAP(load##size, size, false) WRAP(store##size, size, true)

WRAP_SIZE(1)
WRAP_SIZE(2)
WRAP_SIZE(4)
WRAP_SIZE(8)
WRAP_SIZE(16)

extern "C" void __wrap___asan_loadN(const void* at, size_t size) {
  touch(at, size, false);
  __real___asan_loadN(at, size);
}

extern "C" void __wrap___asan_storeN(const void* at, size_t size) {
  touch(at, size, true);
  __real___asan_storeN(at, size);
}
