// fp8comm._C.cpu: the choice of instruction set, `run`, and advice on fresh memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "cpu/changes.h"
#include "cpu/operands.h"
#include "cpu/run.h"
#include "cpu/snapshots.h"

namespace py = pybind11;
using namespace py::literals;

namespace fp8comm::cpu {
namespace {

// A few microseconds of work: less than it can take to get the GIL back from another thread.
constexpr int64_t kMaxElementsWithGil = 1 << 14;

struct InstructionSet {
  std::string name;
  const Loops* loops;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef FP8COMM_WITH_AVX
  // Every processor with both also has FMA, and F16C, for which older compilers cannot ask.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &kAvx512Loops});
    }
    sets.push_back({"avx2", &kAvx2Loops});
  }
#endif
  sets.push_back({"portable", &kPortableLoops});
  return sets;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& find(const std::string& name, const std::string& what) {
  std::string names;
  for (const InstructionSet& set : available()) {
    if (set.name == name) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw py::value_error(what + " is '" + name + "', but this processor and build have " + names);
}

const InstructionSet* selected = nullptr;  // Guarded by the GIL.

// FP8COMM_ISA is read at first use, so that a bad value does not break the import.
const InstructionSet& current() {
  if (!selected) {
    const char* name = std::getenv("FP8COMM_ISA");
    selected = name && *name ? &find(name, "FP8COMM_ISA") : &available().front();
  }
  return *selected;
}

void check_raw_bytes(Kernel kernel, const Table& table, const Operands& operands) {
  const Codec& codec = table.codec;
  const bool raw = codec.dtype == DType::kBytes ||
                   (codec.rule == Rule::kNone && codec.wire_dtype == DType::kBytes);
  const bool copies = (kernel == Kernel::kPack || kernel == Kernel::kUnpack) &&
                      codec.rule == Rule::kNone && codec.dtype == codec.wire_dtype;
  if ((raw && !copies) || operands.sum_dtype == DType::kBytes ||
      operands.residual_dtype == DType::kBytes) {
    throw py::value_error("uint8 can only be copied, by the format 'exact'");
  }
}

void launch(Kernel kernel, const Table& table, const Operands& operands, int threads) {
  check_raw_bytes(kernel, table, operands);
  const Loops& loops = *current().loops;
  std::optional<py::gil_scoped_release> release;
  if (count_elements(table) > kMaxElementsWithGil) release.emplace();
  run(loops, kernel, table, operands, threads);
}

template <typename Job>
void launch_job(const Job& job, int threads) {
  const Loops& loops = *current().loops;
  const py::gil_scoped_release release;
  run(loops, job, threads);
}

// Only advice: where the system cannot follow it, the memory works as before.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + size) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

std::vector<std::string> names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available()) names.push_back(set.name);
  return names;
}

}  // namespace
}  // namespace fp8comm::cpu

namespace fp8comm {

void bind_cpu(py::module_ module) {
  module.def("run", &cpu::launch, "kernel"_a, "table"_a, "operands"_a, "threads"_a);
  module.def("run_job", &cpu::launch_job<ColumnPack>);
  module.def("run_job", &cpu::launch_job<Transposition>);
  module.def("run_job", &cpu::launch_job<Swizzle>);
  module.def("run_job", &cpu::launch_job<RowComparison>);
  module.def("run_job", &cpu::launch_job<SnapshotUpdate>);
  module.def("run_job", &cpu::launch_job<FindChanges>);
  module.def("run_job", &cpu::launch_job<JoinRecords>);
  module.def("run_job", &cpu::launch_job<ApplyChanges>);
  module.def("advise_huge_pages", &cpu::advise_huge_pages);
  module.def("instruction_sets", &cpu::names);
  module.def("instruction_set", [] { return cpu::current().name; });
  module.def("set_instruction_set", [](const std::string& name) {
    cpu::selected = &cpu::find(name, "the instruction set");
  });
#ifdef _OPENMP
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
}

}  // namespace fp8comm
