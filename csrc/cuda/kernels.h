// The CUDA backend, for code that a host compiler builds. Failures are thrown.
#pragma once

#include <vector>

#include "codec/changes.h"
#include "codec/operands.h"
#include "codec/snapshots.h"
#include "cuda/layout.h"

namespace fp8comm::cuda {

// `run` and `load` make `device` the thread's current one and leave it so. Only the caller can put
// the previous one back without creating a context on a device that was never used.

// Enqueues the kernel. `image` is the device's copy of `layout.image()`, unless that is inline.
// `scratch` is device memory of `scratch_bytes`, which the stream may reuse afterwards.
void run(Kernel kernel, const Layout& layout, const uint8_t* image, const Operands& operands,
         int64_t* scratch, int device, void* stream);

void run(const ColumnPack& job, int device, void* stream);
void run(const Transposition& job, int device, void* stream);
void run(const Swizzle& job, int device, void* stream);
void run(const RowComparison& job, int device, void* stream);
void run(const SnapshotUpdate& job, int device, void* stream);
void run(const FindChanges& job, int device, void* stream);
void run(const JoinRecords& job, int device, void* stream);
void run(const ApplyChanges& job, int device, void* stream);

// Loads the machine code that the layout needs, which a first launch would otherwise wait for.
void load(const Layout& layout, int device);

// 0, unless the operands have more base addresses than fit into a kernel's arguments.
int64_t scratch_bytes(const Operands& operands);

// As CUDA writes versions: 13000 is 13.0. Without a driver, its version is 0.
int runtime_version();
int driver_version();

// The compute capabilities that were compiled, such as 90.
std::vector<int> architectures();

}  // namespace fp8comm::cuda
