// The fp8comm._C.cuda submodule. fp8comm/kernels/cuda.py supplies streams and device memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/kernels.h"

namespace py = pybind11;
using namespace py::literals;

namespace fp8comm {

namespace {

template <typename Job>
void run_job(const Job& job, int device, uintptr_t stream) {
  cuda::run(job, device, reinterpret_cast<void*>(stream));
}

}  // namespace

void bind_cuda(py::module_ module) {
  using cuda::Layout;
  // A launch blocks while the stream's queue is full, perhaps on work of another Python thread.
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Layout>(module, "Layout")
      .def(py::init<const Table&>(), "table"_a)
      .def_property_readonly("is_inline", &Layout::is_inline)
      .def("image", [](const Layout& self) { return py::bytearray(self.image()); });
  module.def(
      "run",
      [](Kernel kernel, const Layout& layout, uintptr_t image, const Operands& operands, int device,
         uintptr_t stream, uintptr_t scratch) {
        cuda::run(kernel, layout, reinterpret_cast<const uint8_t*>(image), operands,
                  reinterpret_cast<int64_t*>(scratch), device, reinterpret_cast<void*>(stream));
      },
      "kernel"_a, "layout"_a, "image"_a, "operands"_a, "device"_a, "stream"_a, "scratch"_a = 0,
      WithoutGil());
  module.def("run_job", &run_job<ColumnPack>, WithoutGil());
  module.def("run_job", &run_job<Transposition>, WithoutGil());
  module.def("run_job", &run_job<Swizzle>, WithoutGil());
  module.def("run_job", &run_job<RowComparison>, WithoutGil());
  module.def("run_job", &run_job<SnapshotUpdate>, WithoutGil());
  module.def("run_job", &run_job<FindChanges>, WithoutGil());
  module.def("run_job", &run_job<JoinRecords>, WithoutGil());
  module.def("run_job", &run_job<ApplyChanges>, WithoutGil());
  module.def("scratch_bytes", &cuda::scratch_bytes, "operands"_a);
  module.def("load", &cuda::load, "layout"_a, "device"_a, WithoutGil());
  module.def("runtime_version", &cuda::runtime_version);
  module.def("driver_version", &cuda::driver_version);
  module.def("architectures", &cuda::architectures);
}

}  // namespace fp8comm
