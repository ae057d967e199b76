// Runs a grid. Each thread is a fiber that goes as far ahead of the others as CUDA allows.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "shim.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace shim {
namespace {

using Registers = void* [5];

struct Fiber {
  Registers registers;
  bool has_started;
  Meeting meeting;
  uint32_t offer;
  alignas(64) char stack[64 * 1024];
};

Fiber fibers[kMaxThreads];
Registers scheduler;
Offers offers;
const std::function<void()>* kernel;

// swapcontext would make a system call at every switch.
[[gnu::noinline]] void jump(Registers to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void swap(Registers from, Registers to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void run_kernels() {
  while (true) {
    (*kernel)();
    check_no_copy_is_pending();
    meet({Meeting::kExit, 0});
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, run_kernels, 0);
  fiber.has_started = true;
  setcontext(&context);
}

[[gnu::noinline]] Meeting resume(int thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (fiber.has_started) {
    swap(scheduler, fiber.registers);
  } else if (__builtin_setjmp(scheduler) == 0) {
    start(fiber);
  }
  return fiber.meeting;
}

uint32_t in_turn(uint32_t index, uint32_t count) {
  return shim_state.backwards ? count - 1 - index : index;
}

// Runs each member until it stops, which all must do at one place.
template <typename Run>
Meeting run_all(int count, Run run, const char* complaint) {
  const Meeting first = run(in_turn(0, count));
  for (int i = 1; i < count; ++i) {
    const Meeting next = run(in_turn(i, count));
    if (next.kind != first.kind || next.line != first.line) fail(complaint);
  }
  return first;
}

Meeting run_warp(int warp) {
  const auto run_lane = [&](int lane) { return resume(warp * kLanes + lane); };
  while (true) {
    const Meeting meeting = run_all(kLanes, run_lane, "a warp's lanes wait at different places");
    if (meeting.kind == Meeting::kBlockBarrier || meeting.kind == Meeting::kExit) return meeting;
    if (meeting.kind == Meeting::kWarpBarrier) pass_warp_barrier(warp);
    for (int lane = 0; lane < kLanes; ++lane) offers[lane] = fibers[warp * kLanes + lane].offer;
  }
}

void run_block() {
  const int warps = blockDim.x / kLanes;
  while (run_all(warps, run_warp, "a block's warps wait at different places").kind !=
         Meeting::kExit) {
    pass_block_barrier();
  }
}

}  // namespace

const Offers& meet(Meeting meeting, uint32_t mask, uint32_t offer) {
  if (mask != ~0u) fail("a mask leaves out lanes");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.meeting = meeting;
  fiber.offer = offer;
  swap(fiber.registers, scheduler);
  return offers;
}

uint32_t largest(const Offers& offers) { return *std::max_element(offers.begin(), offers.end()); }

void run_grid(const std::function<void()>& function, int shared_bytes) {
  kernel = &function;
  const int64_t last = shim_state.last_blocks;
  const uint32_t across = last == 0 ? gridDim.x : std::min<int64_t>(last, gridDim.x);
  const uint32_t blocks = across * gridDim.y * gridDim.z;
  for (uint32_t i = 0; i < blocks; ++i) {
    const uint32_t block = in_turn(i, blocks), row = block / across;
    blockIdx = {gridDim.x - across + block % across, row % gridDim.y, row / gridDim.y};
    open_shared_memory(shared_bytes);
    run_block();
  }
}

void fail(const char* what) {
  fprintf(stderr, "%s: thread %u of block (%u, %u, %u)\n", what, threadIdx.x, blockIdx.x,
          blockIdx.y, blockIdx.z);
  __sanitizer_print_stack_trace();
  _Exit(1);
}

}  // namespace shim
