// Stands in for CUDA's header. A copy lands as late as it may: when its thread waits for it.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* shared, const void* global, size_t size);
void __pipeline_commit();
void __pipeline_wait_prior(size_t pending);
