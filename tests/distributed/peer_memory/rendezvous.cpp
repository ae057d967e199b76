// Does to a group what torch's symmetric memory does, with the installed torch's own headers.
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/symm_mem/CUDASymmetricMemoryUtils.hpp>

// Returns the sum of all ranks' values, after `earlier` rounds in another group.
extern "C" int meet(const char* name, int earlier, int value) {
  c10d::symmetric_memory::StoreExchange exchange("CUDASymmetricMemory");
  const c10::intrusive_ptr<c10d::Store> elsewhere = c10::make_intrusive<c10d::HashStore>();
  for (int round = 0; round < earlier; ++round) exchange.all_gather(elsewhere, 0, 1, round);

  const auto group = c10d::resolve_process_group(name);
  if (group->getGroupName() != name) return -1;
  const auto store = group->getStore();
  const int rank = group->getRank(), size = group->getSize();
  int sum = 0;
  exchange.barrier(store, rank, size);
  for (const int given : exchange.all_gather(store, rank, size, value)) sum += given;
  exchange.barrier(store, rank, size);
  return sum;
}
