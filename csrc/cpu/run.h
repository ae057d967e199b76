#pragma once

#include "cpu/loops.h"

namespace fp8comm::cpu {

int64_t count_elements(const Table& table);

// Runs a launch on up to `max_threads` threads. Their number changes no result.
void run(const Loops& loops, Kernel kernel, const Table& table, const Operands& operands,
         int max_threads);

}  // namespace fp8comm::cpu
