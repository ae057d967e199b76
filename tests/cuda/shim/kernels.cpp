// The CUDA backend's source, unchanged. This is the file that the sanitizers instrument.
#include "device.h"

#include "cuda/changes.cu"
#include "cuda/kernels.cu"
#include "cuda/layout.cpp"
#include "cuda/operands.cu"
#include "cuda/snapshots.cu"

template <typename Argument>
static void call_with(void (*function)(Argument), const void* argument) {
  function(*static_cast<const Argument*>(argument));
}

void shim::call_kernel(const void* kernel, const void* argument) {
  using namespace fp8comm;
  using namespace fp8comm::cuda;
  const auto call = [&](auto* function) {
    if (kernel != entry(function)) return false;
    call_with(function, argument);
    return true;
  };
  const auto call_one_of = [&](auto*... functions) { return (call(functions) || ...); };
  const bool is_without_table = call_one_of(
      write_shifts_kernel, swizzle_kernel, transpose_kernel, pack_columns_kernel<Element::kE4M3>,
      pack_columns_kernel<Element::kE5M2>, pack_columns_kernel<Element::kE2M1>,
      pack_columns_kernel<Element::kInt8>, pack_columns_kernel<Element::kCubic>,
      pack_whole_columns_kernel<Element::kE4M3>, pack_whole_columns_kernel<Element::kE5M2>,
      pack_rotated_columns_kernel, find_changes_kernel, join_records_kernel, apply_changes_kernel,
      compare_rows_kernel, update_snapshot_kernel);
  if (!is_without_table) call_with(reinterpret_cast<KernelFunction>(kernel), argument);
}
