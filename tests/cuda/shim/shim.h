// A GPU on the host. threads.cpp runs a grid, memory.cpp watches it, runtime.cpp launches it.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>

// What a test sets and reads. `State` in plugin.py mirrors it.
struct ShimState {
  int64_t capability = 90;
  int64_t backwards = 0;     // Whether blocks, warps and lanes run from the last to the first.
  int64_t last_blocks = 0;   // If not 0, only so many blocks at the end of the x axis run.
  int64_t failing_call = 0;  // Which of the runtime's `calls` fails.
  int64_t planted_bug = 0;
  // How far the approximate functions are off, in units of 2^-20: absolutely, and relatively.
  int64_t log2_error = 0;
  int64_t exp2_error = 0;
  const uint8_t* watched = nullptr;
  int64_t watched_size = 0;
  uint8_t* reads = nullptr;  // A counter for each watched byte.
  // If set, it runs each launch in the place of the compiled source.
  void (*runner)(const void* kernel, int64_t across, int64_t down, int64_t threads,
                 const void* argument, int64_t shared_bytes) = nullptr;

  int64_t calls = 0;
  int64_t launches = 0;
  int64_t copies = 0;  // Into shared memory, which only the general kernels make.
  int64_t most_blocks = 0;
  int64_t device = 0;
  int64_t green_context = 0;  // Whether one is current, in place of the device's primary context.
  void* stream = nullptr;
};

extern "C" __attribute__((visibility("default"))) ShimState shim_state;

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace shim {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr int kMaxShared = 227 * 1024;

struct Meeting {
  enum Kind { kExchange, kWarpBarrier, kBlockBarrier, kExit } kind;
  int line;
};

using Offers = std::array<uint32_t, kLanes>;

// Waits for the rest of the warp, or of the block, and returns what each lane offered.
const Offers& meet(Meeting meeting, uint32_t mask = ~0u, uint32_t offer = 0);
uint32_t largest(const Offers& offers);

void call_kernel(const void* kernel, const void* argument);
void run_grid(const std::function<void()>& kernel, int shared_bytes);
[[noreturn]] void fail(const char* what);

// Only barriers order memory: a shuffle does not.
void open_shared_memory(int bytes);
void pass_warp_barrier(int warp);
void pass_block_barrier();
void check_no_copy_is_pending();

}  // namespace shim
