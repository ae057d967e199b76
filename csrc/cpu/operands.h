#pragma once

#include "codec/operands.h"
#include "cpu/loops.h"

namespace fp8comm::cpu {

// Each runs on up to `max_threads` threads. Their number changes no result.
void run(const Loops& loops, const ColumnPack& job, int max_threads);
void run(const Loops& loops, const Transposition& job, int max_threads);
void run(const Loops& loops, const Swizzle& job, int max_threads);

}  // namespace fp8comm::cpu
