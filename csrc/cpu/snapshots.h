#pragma once

#include "codec/snapshots.h"
#include "cpu/loops.h"

namespace fp8comm::cpu {

// Each runs on up to `max_threads` threads. Their number changes no result.
void run(const Loops& loops, const RowComparison& job, int max_threads);
void run(const Loops& loops, const SnapshotUpdate& job, int max_threads);

}  // namespace fp8comm::cpu
