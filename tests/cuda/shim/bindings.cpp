// fp8comm._C with its CUDA half, and of the CPU's only what host.cpp has.
#include "module.cpp"
// Only now, since GCC needs the weak declaration of bind_cuda before its definition.
#include "cpu/signals.cpp"
#include "cuda/bind.cpp"

namespace fp8comm {

template <typename Job>
void run_on_host(const Job& job, int threads);

void bind_cpu(py::module_ module) {
  module.def("run_on_host", &run_on_host<FindChanges>);
  module.def("run_on_host", &run_on_host<JoinRecords>);
  module.def("run_on_host", &run_on_host<ApplyChanges>);
  module.def("advise_huge_pages", [](uintptr_t, size_t) {});
}

}  // namespace fp8comm
